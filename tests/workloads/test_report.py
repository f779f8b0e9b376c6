"""unigemm report. The times here are made up, so that every ratio can be worked out by hand."""

import base64
import csv
import io
import json
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

HOSTILE = '=1+1 <script>alert(1)</script> | [x](http://x) "\x1b[2J $\\bad{'


def write_run(path, model, times, counts=None, text="", **machine):
    """A file of format 1, written out here so that later releases must go on reading it.

    `times` has, for each m, each backend's time, status, or time and spread.
    """

    def measurement(backend, outcome):
        if isinstance(outcome, str):
            return {"backend": backend, "status": outcome, "reason": text or "it cannot"}
        time, spread = outcome if isinstance(outcome, tuple) else (outcome, 0)
        figures = {"device_us": time, "spread_us": spread, "host_us": 1.5, "error": 2e-4, "checked": 9}
        return {"backend": backend, "status": "passed", "kernel": text or "k", "steps": [text] * bool(text), **figures}

    problems = [
        {
            "spec": {"m": m, "n": 96, "k": 32, "a": "float16"},
            "count": (counts or {}).get(m, 1),
            "label": text,
            "chosen": next(iter(outcomes)),
            "measurements": [measurement(*pair) for pair in outcomes.items()],
            "a_later_field": 1,
        }
        for m, outcomes in times.items()
    ]
    about = {"kind": "cuda", "model": model, "bytes_per_us": 1e6, "flops_per_us": {"float16": 1e8}, **machine}
    Path(path).write_text(json.dumps({"unigemm_results": 1, "machine": about, "problems": problems}))


def standings(printed):
    return {standing["series"]: standing for standing in printed.json["standings"]}


@pytest.fixture
def two_cards(cli):
    write_run("a.json", "Card A", {1: {"torch": 10}, 2: {"torch": 100}, 3: {"torch": 5000}}, {1: 10})
    write_run("b.json", "Card B", {1: {"lt": 2.5}, 2: {"lt": 25}, 3: {"lt": "unsupported"}, 4: {"lt": 900}})


def test_a_ratio_counts_calls_and_only_shared_problems(cli, two_cards):
    printed = cli("report a.json b.json --json --price 'card a=3.6' --price B=7.2")
    theirs = standings(printed)["lt on Card B"]
    assert (theirs["shared"], theirs["shared_us"], theirs["reference_us"], theirs["speedup"]) == (2, 50, 200, 4)
    assert (theirs["timed"], theirs["workload_us"]) == (3, 950)
    assert (theirs["cost"], theirs["reference_cost"]) == pytest.approx((0.1, 0.2))
    assert printed.json["conclusions"][0].startswith("lt on Card B is 4.00 times as fast as torch on Card A on the 2")
    assert standings(cli("report a.json b.json --json --against lt"))["torch on Card A"]["speedup"] == 0.25
    assert "it cannot" in cli("report a.json b.json").out


def test_the_conclusion_says_when_problems_disagree(cli):
    write_run("a.json", "Card", {1: {"torch": 10, "lt": 5}, 2: {"torch": 100, "lt": 215}, 3: {"torch": 1, "lt": 1}})
    report = cli("report a.json --json --note 'At 400 W.'").json
    assert report["conclusions"][0].endswith("221 us against 111 us. It is faster on 1 of them, and slower on 1.")
    assert report["caveats"] == ["At 400 W."]


def test_parts_of_one_run_merge_and_repeats_stay_apart(cli):
    for name, m in (("a", 1), ("b", 2), ("c", 2)):
        write_run(f"{name}.json", "Card", {m: {"lt": 10}})
    assert {name: x["timed"] for name, x in standings(cli("report a.json b.json --json")).items()} == {"lt on Card": 2}
    assert list(standings(cli("report b.json c.json --json"))) == ["lt on Card [b]", "lt on Card [c]"]
    assert list(standings(cli("report b.json New=c.json --json"))) == ["lt on Card", "lt on New"]


def test_other_tools_timings_are_labelled_as_imported(cli, two_cards):
    rows = "GemmTunableOp_Half_TN,tn_96_1_32,Gemm_1,0.02\nGemmTunableOp_Half_TN,tn_96_2_32,Default,inf\n"
    Path("tuned.csv").write_text("Validator,GCN_ARCH_NAME,gfx90a:xnack-\n" + rows)
    header = "[0]:transA,transB,m,n,k,a_type,b_type,d_type,CPU-us,us\n"
    results = "".join(f"{header}    T,N,96,2,32,f16_r,f16_r,f16_r,7777,{us}\n" for us in (60, 50))
    Path("bench.txt").write_text("Device ID 0 : Card C gfx942:xnack-\n" + results)
    printed = cli("report tuned.csv bench.txt a.json --json --against torch")
    assert {name: x["speedup"] for name, x in standings(printed).items()} == {
        "TunableOp on gfx90a (imported)": 0.5,
        "hipblaslt-bench on Card C (imported)": 2,
        "torch on Card A": 1,
    }
    assert "left out 1 of its 2 problems" in " ".join(printed.json["caveats"])


def test_simulated_times_appear_nowhere(cli, two_cards):
    write_run("sim.json", "gfx942", {1: {"lt": 777.25}, 2: {"lt": 777.25}}, simulated=True)
    printed = cli("report sim.json a.json -o r.html -o r.md -o r.csv -o r.json").out + cli("report sim.json").out
    for text in (printed, *(Path(f"r.{suffix}").read_text() for suffix in ("html", "md", "csv", "json"))):
        assert "simulated" in text
        assert "777" not in re.sub(r"base64,[^\"]*", "", text)
    assert list(standings(cli("report sim.json a.json --json"))) == ["torch on Card A"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text = [], [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_starts_with_the_conclusion_and_needs_no_network(cli, two_cards):
    cli("report a.json b.json -o report.html")
    page = Page("report.html")
    parts = (
        "4.00 times as fast",
        "Throughput against m",
        "Roofline",
        "Accuracy",
        "Failed or unsupported",
        "Each problem",
    )
    places = [page.text.index(part) for part in parts]
    assert places == sorted(places)
    assert len(page.addresses) == 3  # one sweep, and two rooflines
    for address in page.addresses:
        assert address.startswith("data:image/svg+xml;base64,")
        assert "TFLOP/s" in "".join(ElementTree.fromstring(base64.b64decode(address.partition(",")[2])).itertext())


def test_the_results_in_the_docs_still_open(cli):
    results = Path(__file__).parents[2] / "docs/report/h100.json"
    assert cli(f"report --baseline '{results}' '{results}' --json").json["timed"] > 50


def test_text_from_files_stays_text(cli):
    write_run("run.json", HOSTILE, {1: {HOSTILE: 1}, 2: {HOSTILE: "failed"}}, text=HOSTILE, versions={HOSTILE: HOSTILE})
    cli("report run.json -o report.html")
    page = Page("report.html")
    assert page.tags.count("script") == 1 and "<script>alert(1)</script>" in page.text
    assert "\x1b" not in cli("report run.json").out
    assert not re.search(r"(?<!\\)(<script|\]\(http|\| \[x)", cli("report run.json --format markdown").out)
    rows = list(csv.DictReader(io.StringIO(cli("report run.json --format csv").out)))
    assert [(row["label"][:5], row["device_us"]) for row in rows] == [("'=1+1", "1.0"), ("'=1+1", "")]
    assert not any(cell.startswith("=") for row in rows for cell in row.values())


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        (100, 104, None),
        (100, 50, None),
        (100, 110, "slower"),
        ((100, 4), (110, 4), None),
        ((100, 4), (120, 4), "slower"),
        (100, "failed", "failed"),
        ("unsupported", "failed", "failed"),
        (100, "unsupported", "unsupported"),
        (100, "suspect", "suspect"),
        ("failed", "failed", None),
        ("failed", 100, None),
        (100, None, "missing"),
    ],
)
def test_the_gate(cli, old, new, kind):
    write_run("old.json", "Card", {1: {"lt": 10}, 2: {"lt": old}})
    write_run("new.json", "Card", {1: {"lt": 10}} | ({2: {"lt": new}} if new else {}))
    verdict = cli("report --baseline old.json new.json --json", 1 if kind else 0).json
    assert [(each["spec"]["m"], each["kind"]) for each in verdict["regressions"]] == [(2, kind)] * bool(kind)


def test_the_gate_sees_a_worse_choice_of_backend(cli):
    write_run("old.json", "Card", {1: {"lt": 10, "ours": 20}})
    write_run("new.json", "Card", {1: {"ours": 20, "lt": 10}})
    assert "SLOWER 1x96x32 fp16 on unigemm's choice" in cli("report --baseline old.json new.json", 1).out
    assert "regressions: 0" in cli("report --baseline old.json new.json --tolerance 150").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--baseline a.json b.json", "leave out --baseline"),
        ("--baseline '' b.json", "--baseline is empty"),
        ("a.json -o a.json", "holds an input"),
        ("a.json -o b.json", "holds the results of a run"),
        ("a.json -o report.pdf", ".html"),
        ("a.json b.json --against card", "fits 2 series"),
        ("a.json --price Z=1", "'Card A'"),
        ("a.json --price A=1,50", "DEVICE=AMOUNT"),
        ("absent.json", "cannot be read"),
    ],
)
def test_bad_arguments(cli, two_cards, arguments, message):
    before = [Path(name).read_text() for name in ("a.json", "b.json")]
    assert message in cli(f"report {arguments}", 2).err
    assert [Path(name).read_text() for name in ("a.json", "b.json")] == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"unigemm_results": 1', '"unigemm_results": 2', "upgrade unigemm"),
        ('"device_us": 10,', '"device_us": NaN,', "problems[0].measurements[0].device_us is nan"),
        ('"device_us": 10,', '"device_us": "fast",', "device_us is 'fast'"),
        ('"device_us": 10,', '"device_us": 1e-320,', "which no call takes"),
        ('"passed"', '"great"', "a status is 'great'"),
        ('"model"', '"make"', "machine.model is None"),
        ("}]}]}", "", "line 1 is not valid JSON"),
    ],
)
def test_damaged_results(cli, two_cards, old, new, message):
    text = Path("a.json").read_text().replace(', "a_later_field": 1', "")
    Path("a.json").write_text(text.replace(old, new))
    assert message in cli("report a.json", 2).err


def test_files_that_name_no_device_are_not_taken_for_one_machine(cli):
    for m in (1, 2):
        Path(f"{m}.csv").write_text(f"GemmTunableOp_Half_TN,tn_96_{m}_32,Gemm_1,0.02\n")
    assert [x["timed"] for x in cli("report 1.csv 2.csv --json").json["standings"]] == [1, 1]
    assert [x["timed"] for x in cli("report Mine=1.csv Mine=2.csv --json").json["standings"]] == [2]


def test_an_absurd_imported_time_is_refused(cli):
    Path("tuned.csv").write_text("GemmTunableOp_Half_TN,tn_96_7_32,Gemm_1,1e-320\n")
    assert "(line 1): the time is '1e-320'" in cli("report tuned.csv", 2).err


def test_shared_problems_without_calls_give_no_ratio(cli):
    write_run("a.json", "Card", {1: {"torch": 10, "lt": 5}}, {1: 0})
    assert "shares only problems with no calls" in cli("report a.json").out


def test_two_schemes_of_scales_are_two_sweeps(cli):
    plain = {"n": 256, "k": 256, "a": "float8_e4m3fn", "d": "bfloat16"}
    write_run("a.json", "Card", {m: {"lt": 10} for m in range(6)})
    content = json.loads(Path("a.json").read_text())
    for at, row in enumerate(content["problems"]):
        row["spec"] = plain | {"m": 1 + at // 2} | ({"a_block": [1, 128], "b_block": [128, 128]} if at % 2 else {})
    Path("a.json").write_text(json.dumps(content))
    cli("report a.json -o report.html")
    assert re.findall(r"to bf16, weights (\S+)</figcaption>", Path("report.html").read_text()) == ["e4m3", "e4m3/128"]

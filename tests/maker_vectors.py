"""One made-up [32, 8] matrix with two groups, as each format's own package packs it. Bytes are in file order."""

import ml_dtypes
import numpy as np

(k, n), (group, column) = np.indices((32, 8)), np.indices((2, 8))
CODES, ZEROS, SCALES = (3 * k + 5 * n + k // 8) % 16, (5 * group + 3 * column) % 16, (column + 1) / 2.0 ** (group + 1)
GROUPS, SCATTERED_GROUPS = np.arange(32, dtype="int32") // 16, np.arange(32, dtype="int32") * 5 % 32 // 16
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])

ASYMMETRIC = (CODES - ZEROS[GROUPS]) * SCALES[GROUPS]
ACT_ORDER = (CODES - ZEROS[SCATTERED_GROUPS]) * SCALES[SCATTERED_GROUPS]
MXFP4 = E2M1[CODES] * 2.0 ** (n - 3)
NVFP4 = E2M1[CODES] * SCALES[GROUPS] / 4


def stored(dtype, shape, text):
    return np.frombuffer(bytes.fromhex(text), getattr(ml_dtypes, dtype, dtype)).reshape(shape)


# gptqmodel 7.7.0, from ASYMMETRIC. ACT_ORDER gives the same words.
GPTQ_WORDS = stored(
    "int32",
    (4, 8),
    "3096fc52 85eb41a7 da3096fc 2f85eb41 74da3096 c92f85eb 1e74da30 63c92f85 c92f85eb 1e74da30 63c92f85"
    "b81e74da 0d63c92f 52b81e74 a70d63c9 fc52b81e 52b81e74 a70d63c9 fc52b81e 41a70d63 96fc52b8 eb41a70d"
    "3096fc52 85eb41a7 eb41a70d 3096fc52 85eb41a7 da3096fc 2f85eb41 74da3096 c92f85eb 1e74da30",
)
GPTQ_V1_ZEROS = stored("int32", (2, 1), "1f85eb41 74da3096")
GPTQ_V2_ZEROS = stored("int32", (2, 1), "3096fc52 85eb41a7")

# autoawq 0.2.9, from ASYMMETRIC.
AWQ_WORDS = stored(
    "int32",
    (32, 1),
    "a0e4f539 d317286c 064a5b9f 397d8ec2 6ca0b1f5 9fd3e428 c206175b f5394a8e 397d8ec2 6ca0b1f5 9fd3e428"
    "c206175b f5394a8e 286c7db1 5b9fa0e4 8ec2d317 c206175b f5394a8e 286c7db1 5b9fa0e4 8ec2d317 b1f5064a"
    "e428397d 175b6ca0 5b9fa0e4 8ec2d317 b1f5064a e428397d 175b6ca0 4a8e9fd3 7db1c206 a0e4f539",
)
AWQ_ZEROS = stored("int32", (2, 1), "602c935f b571e8a4")

# compressed-tensors 0.21.0, from ASYMMETRIC, from MXFP4, and from NVFP4 with a global scale of 4.
COMPRESSED_WORDS = stored(
    "int32",
    (8, 4),
    "3096fc52 c92f85eb 52b81e74 eb41a70d 85eb41a7 1e74da30 a70d63c9 3096fc52 da3096fc 63c92f85 fc52b81e"
    "85eb41a7 2f85eb41 b81e74da 41a70d63 da3096fc 74da3096 0d63c92f 96fc52b8 2f85eb41 c92f85eb 52b81e74"
    "eb41a70d 74da3096 1e74da30 a70d63c9 3096fc52 c92f85eb 63c92f85 fc52b81e 85eb41a7 1e74da30",
)
COMPRESSED_ZEROS = stored("int32", (1, 2), "3096fc52 85eb41a7")
FP4_BYTES = stored(
    "uint8",
    (8, 16),
    "3096fc52 c92f05eb 52b01e74 eb41a70d 05eb41a7 1e74da30 a70d63c9 3096fc52 da3096fc 63c92f05 fc52b01e"
    "05eb41a7 2f05eb41 b01e74da 41a70d63 da3096fc 74da3096 0d63c92f 96fc52b0 2f05eb41 c92f05eb 52b01e74"
    "eb41a70d 74da3096 1e74da30 a70d63c9 3096fc52 c92f05eb 63c92f05 fc52b01e 05eb41a7 1e74da30",
)
MXFP4_SCALES = stored("uint8", (8, 1), "7c7d7e7f 80818283")
NVFP4_SCALES = stored("float8_e4m3fn", (8, 2), "30283830 3c344038 423a443c 463e4840")

# amd-quark 0.13, from CODES - 8 and ZEROS - 8.
QUARK_COLUMN_WORDS = stored(
    "int32",
    (8, 4),
    "e8a41bd7 713da460 0ac63df9 935fc682 3df9602c c682f9b5 5f1b824e e8a41bd7 824eb571 1bd74e0a a460d793"
    "3df9602c d7930ac6 602c935f f9b52ce8 824eb571 2ce85f1b b571e8a4 4e0a713d d7930ac6 713da460 0ac63df9"
    "935fc682 2ce85f1b c682f9b5 5f1b824e e8a41bd7 713da460 1bd74e0a a460d793 3df9602c c682f9b5",
)
QUARK_LINEAR_WORDS = stored(
    "int32",
    (8, 4),
    "b81e74da 41a70d63 da3096fc 63c92f85 0d63c92f 96fc52b8 2f85eb41 b81e74da 52b81e74 eb41a70d 74da3096"
    "0d63c92f a70d63c9 3096fc52 c92f85eb 52b81e74 fc52b81e 85eb41a7 1e74da30 a70d63c9 41a70d63 da3096fc"
    "63c92f85 fc52b81e 96fc52b8 2f85eb41 b81e74da 41a70d63 eb41a70d 74da3096 0d63c92f 96fc52b8",
)
QUARK_GROUP_WORDS = stored(
    "int32",
    (32, 1),
    "286c7db1 5b9fa0e4 8ec2d317 b1f5064a e428397d 175b6ca0 4a8e9fd3 7db1c206 b1f5064a e428397d 175b6ca0"
    "4a8e9fd3 7db1c206 a0e4f539 d317286c 064a5b9f 4a8e9fd3 7db1c206 a0e4f539 d317286c 064a5b9f 397d8ec2"
    "6ca0b1f5 9fd3e428 d317286c 064a5b9f 397d8ec2 6ca0b1f5 9fd3e428 c206175b f5394a8e 286c7db1",
)
QUARK_GROUP_ZEROS = stored("int32", (2, 1), "e8a41bd7 3df9602c")

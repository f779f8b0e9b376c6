"""Hopper products that memory limits: few tokens by 16-bit or fp8 weights, and grouped products of any size."""

import os

import pytest

from ipu_train.compat.common import KERAS_3
from ipu_train.runtime import host


@pytest.mark.parametrize(
    ("flags", "users_choice", "expected"),
    [
        ({"avx2"}, None, "1" if KERAS_3 else None),
        ({"avx2"}, "0", "0"),
        ({"asimd"}, None, None),
    ],
)
def test_onednn_is_preferred_with_avx2(monkeypatch, flags, users_choice, expected):
    monkeypatch.setattr(host, "_cpu_flags", lambda: flags)
    monkeypatch.setattr(
        os, "environ", {"TF_ENABLE_ONEDNN_OPTS": users_choice} if users_choice else {}
    )
    host.prefer_onednn()
    assert os.environ.get("TF_ENABLE_ONEDNN_OPTS") == expected


def test_bfloat16_needs_both_the_instructions_and_onednn(monkeypatch):
    for flags, onednn, expected in [
        ({"avx2"}, "1", False),
        ({"avx512_bf16"}, "0", False),
        ({"avx512_bf16"}, "1", True),
    ]:
        monkeypatch.setattr(host, "_cpu_flags", flags.copy)
        monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", onednn)
        assert host.cpu_has_bfloat16() is expected

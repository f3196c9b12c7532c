"""A disk needs no zeros written for a stack's padding, but a bucket must hold the same bytes."""

import pytest

from tests.support import FIXTURES, files_under

pytestmark = pytest.mark.oracle


def test_stacks_on_a_bucket_have_the_bytes_that_they_have_on_a_disk(cli, bucket):
    for dest in ("local/", f"{bucket}/run/"):
        cli(f"reshard {FIXTURES}/tensorflow/ckpt_v3 {dest} --topology v6e-16 --memory 16KiB")
    local = {f"run/{path.name}": data for path, data in files_under("local").items()}
    assert bucket.objects() == local

"""Each way to sign in. A command runs in a new process, since the libraries keep what they find."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from tests.support import EMBTOOL, bucket_proxy, buckets, child_environment

pytestmark = pytest.mark.oracle
SECRET = "wrong-secret"


class Tokens(BaseHTTPRequestHandler):
    """It trades one identity for the proxy's token, and refuses all else with what it was sent."""

    def do_POST(self):
        sent = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        self.server.asked.append(self.path)
        is_known = "subject_token=known-identity" in sent and "cloud-platform" in sent
        granted = {"access_token": bucket_proxy.GCS_TOKEN, "expires_in": 3600}
        body = json.dumps(granted if is_known else {"error": sent}).encode()
        self.send_response_only(200 if is_known else 404)
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_CONNECT = do_POST


@pytest.fixture
def tokens():
    with ThreadingHTTPServer(("127.0.0.1", 0), Tokens) as server:
        server.asked, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def signed_out(tokens, tmp_path):
    """Runs a command without credentials, at home in `tmp_path`. Nothing can leave loopback."""
    np.save("w.npy", np.ones((4, 2), np.float32))

    def run(line, **settings):
        environment = child_environment() | {"HOME": str(tmp_path)}
        environment |= {f"GCE_METADATA_{name}": tokens.host for name in ("HOST", "ROOT", "IP")}
        for name in ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "HTTPS_PROXY", "https_proxy"):
            environment[name] = f"http://{tokens.host}"
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
            del environment[name]
        del environment["GOOGLE_BEARER_TOKEN"]
        environment = {name: value for name, value in (environment | settings).items() if value}
        command = [*EMBTOOL, *line.split()]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


def check_refused(outcome, remedy):
    assert (outcome.returncode, outcome.stderr.count("\n")) == (4, 1), outcome.stderr
    assert "no credentials" in outcome.stderr
    assert remedy in outcome.stderr
    assert SECRET not in outcome.stderr + outcome.stdout


def federation(tokens, identity):
    Path("identity").write_text(identity)
    pool = "projects/1/locations/global/workloadIdentityPools/pool/providers/provider"
    account = {
        "type": "external_account",
        "audience": f"//iam.googleapis.com/{pool}",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"http://{tokens.host}/token",
        "credential_source": {"file": "identity"},
    }
    Path("account.json").write_text(json.dumps(account))
    return {"GOOGLE_APPLICATION_CREDENTIALS": "account.json"}


def test_a_profile_gives_the_keys_and_the_region(s3, signed_out, tmp_path):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text("[profile ads]\nregion = eu-west-3\n")
    (tmp_path / ".aws/credentials").write_text(
        f"[ads]\naws_access_key_id = {buckets.USER}\naws_secret_access_key = {buckets.PASSWORD}\n"
    )
    np.save("w.npy", np.ones((9000, 256), np.float32))  # It is sent in parts.
    outcome = signed_out(f"store w.npy {s3}/w.npy", AWS_PROFILE="ads")
    assert (outcome.returncode, outcome.stderr) == (0, "")
    assert {request["region"] for request in s3.requests()} == {"eu-west-3"}
    assert s3.objects() == {"w.npy": Path("w.npy").read_bytes()}
    check_refused(signed_out(f"inspect {s3}/w.npy", AWS_PROFILE="other"), "AWS_PROFILE")


def test_an_external_account_trades_its_identity_for_a_token(gs, tokens, signed_out):
    outcome = signed_out(f"store w.npy {gs}/w.npy", **federation(tokens, "known-identity"))
    assert (outcome.returncode, outcome.stderr) == (0, "")
    assert set(tokens.asked) == {"/token"}
    assert len(tokens.asked) <= 2 < len(gs.requests())  # A token serves many requests.
    assert list(gs.objects()) == ["w.npy"]
    check_refused(signed_out(f"inspect {gs}/w.npy", **federation(tokens, SECRET)), "gcloud auth")


def test_an_emulator_needs_no_credentials(gs, tokens, signed_out):
    (gs.root / "w.npy").put(Path("w.npy").read_bytes())
    url, host = f"{gs}/w.npy", f"127.0.0.1:{gs.service.port}"
    outcome = signed_out(f"inspect {url}", GOOGLE_BASE_URL=None, STORAGE_EMULATOR_HOST=host)
    assert (outcome.returncode, outcome.stderr, tokens.asked) == (0, "", [])


def test_missing_credentials_say_how_to_get_them(bucket, tokens, signed_out):
    remedy = "gcloud auth" if bucket.scheme == "gs" else "AWS_ACCESS_KEY_ID"
    check_refused(signed_out(f"load {bucket}/t.emb w.npy"), remedy)
    assert tokens.asked
    assert not bucket.requests()


@pytest.mark.parametrize("text", [None, f'{{"type": "service_account", "x": "{SECRET}"}}'])
def test_a_bad_file_of_credentials_is_named_as_the_cause(gs, signed_out, text):
    if text:
        Path("key.json").write_text(text)
    outcome = signed_out(f"inspect {gs}/x", GOOGLE_APPLICATION_CREDENTIALS="key.json")
    check_refused(outcome, "GOOGLE_APPLICATION_CREDENTIALS")

"""`cargo install` gives a binary that runs the demo outside the checkout."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from harness import ROOT, Browser, find_free_port
from tools import check_output

# The checkout's target directory, so that only this crate is compiled.
TARGET_DIRECTORY = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))


@pytest.fixture
def restore_debug_binary(tmp_path):
    """`cargo install` overwrites target/debug/sessiongate, which other tests run."""
    binary, backup = TARGET_DIRECTORY / "debug/sessiongate", tmp_path / "saved"
    if binary.exists():
        shutil.copy2(binary, backup)
    yield
    if backup.exists():
        binary.unlink(missing_ok=True)
        shutil.move(backup, binary)


def run_cargo_install(directory, *source):
    check_output(
        "cargo",
        "install",
        "--debug",
        "--locked",
        "--target-dir",
        TARGET_DIRECTORY,
        "--root",
        directory,
        *source,
        cwd=directory,
    )
    return directory / "bin/sessiongate"


def assert_demo_runs(stack, binary):
    home, shop_address, admin_address = (
        stack.create_directory("home"),
        f"127.0.0.1:{find_free_port()}",
        f"127.0.0.1:{find_free_port()}",
    )
    command = [binary, "demo", "--listen", shop_address, "--admin", admin_address]
    stack.spawn("demo", command, cwd=home, env={"XDG_STATE_HOME": home}).wait_for_log("The demo shop is at")
    browser = Browser(f"http://{shop_address}")
    assert "grace-h" not in browser.get("/").text
    browser.post("/login", {"user": "grace-h"})
    assert "grace-h" in browser.get("/").text
    assert browser.get("/shop.css").status == 200
    assert Browser(f"http://{admin_address}").get("/").status == 200


@pytest.mark.install
@pytest.mark.usefixtures("restore_debug_binary")
def test_install_from_packaged_crate(stack):
    package_directory, source = stack.create_directory("packed"), stack.create_directory("source")
    check_output(
        "cargo",
        "package",
        "--locked",
        "--no-verify",
        "--allow-dirty",
        "--target-dir",
        package_directory,
        cwd=ROOT,
    )
    (crate,) = package_directory.glob("package/*.crate")
    with tarfile.open(crate) as archive:
        archive.extractall(source, filter="data")
    binary = run_cargo_install(stack.create_directory("installed"), "--path", source / crate.stem)
    shutil.rmtree(source)
    assert_demo_runs(stack, binary)


@pytest.mark.install
@pytest.mark.usefixtures("restore_debug_binary")
def test_install_from_git_url(stack):
    assert_demo_runs(
        stack, run_cargo_install(stack.create_directory("installed"), "--git", ROOT.as_uri(), "sessiongate")
    )


def test_cargo_accepts_container_build_context(tmp_path):
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    check_output(
        "cp",
        "--archive",
        "--parents",
        *(line[1:] for line in lines if line.startswith("!")),
        tmp_path,
        cwd=ROOT,
    )
    metadata = json.loads(check_output("cargo", "metadata", "--no-deps", "--format-version=1", cwd=tmp_path))
    assert all(Path(target["src_path"]).is_file() for target in metadata["packages"][0]["targets"])

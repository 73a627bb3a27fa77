import backends
import pytest

pytest_plugins = ["stack_plugin"]


@pytest.fixture(scope="session")
def express_app(tmp_path_factory):
    return backends.install_express_app(tmp_path_factory.mktemp("express"))

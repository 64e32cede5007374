"""The storage contract on Azurite, Microsoft's emulator of Azure Storage, on loopback."""

import base64
import uuid

import fsspec
import pytest

from tests.storage_contract import StorageContract, Store
from tests.system.processes import Processes, free_ports, program, wait_for

ACCOUNT, KEY = "etl", base64.b64encode(b"test-key-4711").decode()


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder, [port] = tmp_path_factory.mktemp("azure"), free_ports(1)
    endpoint = f"http://127.0.0.1:{port}/{ACCOUNT}"
    connection = f"DefaultEndpointsProtocol=http;AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={endpoint};"
    # Given this and nothing else, adlfs looks for no other credentials and no other endpoint.
    options = {"connection_string": connection}
    with Processes(folder) as running:
        server = running.start(
            *(program("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", port),
            *("--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"),
            env={"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"},
            cwd=folder,
        )
        wait_for(lambda: "successfully listens" in server.stdout)
        fsspec.filesystem("abfs", **options).mkdir("data")
        yield options


class TestAzure(StorageContract):
    @pytest.fixture
    def store(self, options):
        path = f"data/{uuid.uuid4().hex}"
        return Store(f"abfss://{path}", fsspec.filesystem("abfs", **options), path, options)

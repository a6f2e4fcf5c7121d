import pytest

from tests.store.storages import Bucket, Folder, Minio
from tests.store.stores import Stores


@pytest.fixture(scope="package", autouse=True)
def no_credentials_but_the_tests_own():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", "/dev/null")
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", "/dev/null")
        patch.delenv("AWS_PROFILE", raising=False)
        yield


@pytest.fixture(scope="package")
def minio(tmp_path_factory):
    server = Minio(tmp_path_factory.mktemp("minio"))
    try:
        server.wait()
        yield server
    finally:
        server.stop()


@pytest.fixture
def bucket(minio):
    return Bucket(minio)


@pytest.fixture(params=["posix_fs", "oss"])
def storage(request, tmp_path):
    return (
        Folder(tmp_path / "repository") if request.param == "posix_fs" else request.getfixturevalue("bucket")
    )


@pytest.fixture
async def stores(tmp_path):
    stores = Stores(tmp_path)
    async with stores.stack:
        yield stores


@pytest.fixture
async def store(stores, storage):
    return await stores.start(storage)

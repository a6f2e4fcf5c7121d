from tests.framework.isolation import isolate

isolate()

pytest_plugins = ["tests.framework.fixtures", "tests.images.fixtures"]

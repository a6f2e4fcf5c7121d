from structlog import dev

from tests.framework.isolation import isolate

isolate()

# As the services do. The default prints every local, and a large one holds up the event loop for seconds.
dev.ConsoleRenderer.get_active().exception_formatter = dev.plain_traceback

pytest_plugins = ["tests.framework.fixtures", "tests.images.fixtures"]

from tests.framework.isolation import isolate

isolate()

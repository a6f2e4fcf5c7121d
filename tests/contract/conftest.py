"""What holds on every runtime. AENV_TEST_RUNTIME says which one these tests run on."""

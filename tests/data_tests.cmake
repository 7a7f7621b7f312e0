target_compile_definitions(released_state_test PRIVATE GATEFUSE_TEST_DATA="${CMAKE_CURRENT_LIST_DIR}/data")

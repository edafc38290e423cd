include(FetchContent)
set(INSTALL_GTEST OFF)
# An installed GoogleTest is used if there is one, so that the tests can build offline.
FetchContent_Declare(GTest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  URL_HASH SHA256=7b42b4d6ed48810c5362c265a17faebe90dc2373c885e5216439d37927f02926 FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)

file(GLOB test_sources CONFIGURE_DEPENDS *.cc)
add_executable(isoshard_tests ${test_sources})
target_include_directories(isoshard_tests PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(isoshard_tests PRIVATE isoshard_engine GTest::gtest_main)
target_compile_options(isoshard_tests PRIVATE -O1)
set_target_properties(isoshard_tests PROPERTIES UNITY_BUILD ON)

# AVX-512's vector width in instructions that any CPU has, so that most of that variant is tested everywhere.
isoshard_add_kernel_variant(isoshard_tests portable_wide 16)

add_test(NAME isoshard_tests COMMAND isoshard_tests)

# tests/python/project/test_cpp.py starts this one on several ranks.
add_executable(isoshard_rank_tests ranks/job_test.cc)
target_link_libraries(isoshard_rank_tests PRIVATE isoshard GTest::gtest_main)
target_compile_definitions(isoshard_rank_tests PRIVATE ISOSHARD_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
target_compile_options(isoshard_rank_tests PRIVATE -O0)
add_test(NAME isoshard_rank_tests COMMAND isoshard_rank_tests)

# ThreadSanitizer cannot be combined with the others, so it gets its own copy of the few files that it checks.
include(CheckLinkerFlag)
check_linker_flag(CXX -fsanitize=thread has_thread_sanitizer)
if(NOT has_thread_sanitizer)
  message(WARNING "The compiler has no ThreadSanitizer (libtsan), so the protocol test will not look for data races.")
endif()
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  set(protocol layout/layout device/bytes comm/communicator comm/control comm/shm/board comm/shm/shared_heap comm/shm/shm_communicator)
  list(TRANSFORM protocol REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/\\0.cc")
  add_executable(isoshard_thread_tests threads/protocol_test.cc threads/segment_for_threads.cc ${protocol})
  target_include_directories(isoshard_thread_tests PRIVATE "${PROJECT_SOURCE_DIR}/src" "${PROJECT_SOURCE_DIR}/include")
  target_link_libraries(isoshard_thread_tests PRIVATE isoshard::torch GTest::gtest_main)
  target_compile_options(isoshard_thread_tests PRIVATE $<$<BOOL:${has_thread_sanitizer}>:-fsanitize=thread> -g1 -O1)
  target_link_options(isoshard_thread_tests PRIVATE $<$<BOOL:${has_thread_sanitizer}>:-fsanitize=thread>)
  set_target_properties(isoshard_thread_tests PROPERTIES UNITY_BUILD ON)
endif()

file(GLOB cuda_test_sources CONFIGURE_DEPENDS cuda/*.cc)
add_executable(isoshard_cuda_tests ${cuda_test_sources})
target_include_directories(isoshard_cuda_tests PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(isoshard_cuda_tests PRIVATE isoshard_engine isoshard_simulator_parts isoshard_sanitized_kernels GTest::gtest_main)
target_compile_definitions(isoshard_cuda_tests PRIVATE ISOSHARD_STAND_IN_DRIVER="$<TARGET_FILE:isoshard_stand_in_driver>")
target_compile_options(isoshard_cuda_tests PRIVATE -O0)
add_dependencies(isoshard_cuda_tests isoshard_stand_in_driver)
# The engine finds the simulator's launcher by its name.
set_target_properties(isoshard_cuda_tests PROPERTIES UNITY_BUILD ON ENABLE_EXPORTS ON)
add_test(NAME isoshard_cuda_tests COMMAND isoshard_cuda_tests)

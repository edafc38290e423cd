include(FetchContent)
set(INSTALL_GTEST OFF)
# An installed GoogleTest is used if there is one, so that the tests can build offline.
FetchContent_Declare(GTest
  GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2 GIT_SHALLOW ON FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)

file(GLOB test_sources CONFIGURE_DEPENDS *.cc)
add_executable(isoshard_tests ${test_sources})
target_include_directories(isoshard_tests PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(isoshard_tests PRIVATE isoshard GTest::gtest_main)
target_precompile_headers(isoshard_tests PRIVATE <ATen/ATen.h> <gtest/gtest.h>)

# AVX-512's vector width in instructions that any CPU has, so that most of that variant is tested everywhere.
isoshard_add_kernel_variant(isoshard_tests portable_wide 16)

add_test(NAME isoshard_tests COMMAND isoshard_tests)

cmake_minimum_required(VERSION 3.24)
file(STRINGS python/isoshard/__init__.py version_line REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(isoshard VERSION ${version} LANGUAGES CXX)

option(ISOSHARD_PYTHON "Build the Python extension" ${PROJECT_IS_TOP_LEVEL})
option(ISOSHARD_TESTS "Build the C++ tests and benchmarks" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE -O2)
if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE}")
endif()

# A fused multiply-add rounds once where the contract rounds twice, and only some CPUs have one.
add_compile_options(-ffp-contract=off -Wall -Wextra -Wno-missing-field-initializers)

# A parent project's build type must not leave the kernels unoptimised.
add_compile_options($<$<CONFIG:>:-O2>)

# In every build type, as in LibTorch's releases. Otherwise its headers assert on fields that its libraries never set.
add_compile_definitions(NDEBUG)

include(cmake/Torch.cmake)
include(cmake/Kernels.cmake)

file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS src/*.cc)
list(FILTER engine_sources EXCLUDE REGEX "/src/(bindings|libtorch)/[^/]*$|/variant\\.cc$")
add_library(isoshard_engine STATIC ${engine_sources})
target_include_directories(isoshard_engine
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include> PRIVATE src)
target_compile_features(isoshard_engine PUBLIC cxx_std_20)
target_link_libraries(isoshard_engine PUBLIC isoshard::torch PRIVATE ${CMAKE_DL_LIBS})
# Torch's headers take most of the time, so files are compiled together.
set_target_properties(isoshard_engine PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 14)

# at::parallel_for is a template that runs on one thread unless its caller is compiled with OpenMP. The runtime is
# the one that torch has already loaded.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_compile_options(isoshard_engine PRIVATE -fopenmp)
  target_link_libraries(isoshard_engine PRIVATE gomp)
endif()

isoshard_embed_cuda_kernels(isoshard_engine)
isoshard_add_kernel_variant(isoshard_engine portable 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  isoshard_add_kernel_variant(isoshard_engine avx2 8 -mavx2 -mf16c -mfma)
  # GCC 12 warns about its own AVX-512 header.
  isoshard_add_kernel_variant(isoshard_engine avx512 16 -mavx512f -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()

if(SKBUILD)
  # Each compiler process needs about 2 GiB for torch's headers, and pip would start one on every core.
  cmake_host_system_information(RESULT mebibytes QUERY TOTAL_PHYSICAL_MEMORY)
  math(EXPR compilers "${mebibytes} / 3000 + 1")
  set_property(GLOBAL PROPERTY JOB_POOLS "compilers=${compilers}")
  set_target_properties(isoshard_engine PROPERTIES JOB_POOL_COMPILE compilers)
else()
  add_subdirectory(src/libtorch)
  include(cmake/Package.cmake)
endif()
if(ISOSHARD_PYTHON)
  add_subdirectory(src/bindings)
endif()
if(ISOSHARD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/simulator)
  add_subdirectory(benchmarks)
endif()

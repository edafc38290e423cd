# Compiles src/kernels/cpu/variant.cc for one instruction set, and adds the result to a target.
function(isoshard_add_kernel_variant target name lanes)
  add_library(isoshard_${name} OBJECT "${PROJECT_SOURCE_DIR}/src/kernels/cpu/variant.cc")
  target_include_directories(isoshard_${name} PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_compile_definitions(isoshard_${name} PRIVATE ISOSHARD_VARIANT=${name} ISOSHARD_LANES=${lanes})
  target_compile_options(isoshard_${name} PRIVATE -O3 -fno-math-errno -Wno-psabi ${ARGN})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:isoshard_${name}>)
endfunction()

# Gives a target the text of the CUDA kernels, as src/kernels/cuda/source.h declares it.
function(isoshard_embed_cuda_kernels target)
  set(root "${PROJECT_SOURCE_DIR}/src")
  file(GLOB headers CONFIGURE_DEPENDS RELATIVE "${root}" "${root}/kernels/cuda/*.h")
  list(REMOVE_ITEM headers kernels/cuda/source.h)
  foreach(name kernels/cuda/program.cu kernels/formats.h kernels/arithmetic.h ${headers})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${root}/${name}")
    file(READ "${root}/${name}" text)
    string(APPEND files "{\"${name}\", R\"kernels(${text})kernels\"},\n")
  endforeach()
  file(CONFIGURE OUTPUT cuda_source.cc @ONLY CONTENT [[
#include "kernels/cuda/source.h"
std::vector<isoshard::kernels::cuda::SourceFile> isoshard::kernels::cuda::source_files() { return {@files@}; }
]])
  set_source_files_properties("${CMAKE_CURRENT_BINARY_DIR}/cuda_source.cc" PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_sources(${target} PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/cuda_source.cc")
endfunction()

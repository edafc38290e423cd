# Compiles src/kernels/cpu/variant.cc for one instruction set, and adds the result to a target.
function(isoshard_add_kernel_variant target name lanes)
  add_library(isoshard_${name} OBJECT "${PROJECT_SOURCE_DIR}/src/kernels/cpu/variant.cc")
  target_include_directories(isoshard_${name} PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_compile_definitions(isoshard_${name} PRIVATE ISOSHARD_VARIANT=${name} ISOSHARD_LANES=${lanes})
  target_compile_options(isoshard_${name} PRIVATE -O3 -fno-math-errno -Wno-psabi ${ARGN})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:isoshard_${name}>)
endfunction()

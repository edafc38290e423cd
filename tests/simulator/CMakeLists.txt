# The CUDA kernels' own text, built for the host.
function(isoshard_add_host_kernels name)
  add_library(${name} OBJECT host_kernels.cc)
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}/src" PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
  target_compile_options(${name} PRIVATE ${ARGN})
endfunction()
isoshard_add_host_kernels(isoshard_host_kernels)

# An accelerator without hardware: see timeline.h. tests/python/support/simulator.py loads it.
add_library(isoshard_simulator_parts OBJECT collectives.cc device.cc launches.cc operators.cc timeline.cc)
target_link_libraries(isoshard_simulator_parts PRIVATE isoshard::torch)
target_compile_options(isoshard_simulator_parts PRIVATE -O1)
set_target_properties(isoshard_simulator_parts PROPERTIES UNITY_BUILD ON)
add_library(isoshard_simulator MODULE)
target_link_libraries(isoshard_simulator PRIVATE isoshard_simulator_parts isoshard_host_kernels isoshard::torch)

add_library(isoshard_stand_in_driver MODULE stand_in_driver.cc)
target_link_libraries(isoshard_stand_in_driver PRIVATE isoshard_host_kernels)

# tests/cpp/cuda/ runs the kernels on the simulator, under the sanitizers if the compiler has them.
include(CheckLinkerFlag)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
check_linker_flag(CXX -fsanitize=address,undefined has_sanitizers)
if(NOT has_sanitizers)
  message(WARNING "The compiler has no AddressSanitizer (libasan, libubsan), so the CUDA kernels are tested without it.")
  set(sanitizers "")
endif()
isoshard_add_host_kernels(isoshard_sanitized_kernels ${sanitizers} -O1 -g1)
target_link_options(isoshard_sanitized_kernels INTERFACE ${sanitizers})

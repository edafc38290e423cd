# Finds LibTorch and defines isoshard::torch. Torch's own CMake package asks for a CUDA toolkit when torch is a CUDA
# build, as PyPI's is; the engine needs only the CPU libraries, on any device.

if(NOT TORCH_ROOT AND TORCH_INSTALL_PREFIX)
  set(TORCH_ROOT "${TORCH_INSTALL_PREFIX}")  # From find_package(Torch).
elseif(NOT TORCH_ROOT)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT EXISTS "${TORCH_ROOT}/include/ATen/ATen.h")
  message(FATAL_ERROR "Torch was not found. Install it for this Python, or set TORCH_ROOT to a LibTorch folder.")
endif()

file(READ "${TORCH_ROOT}/include/torch/csrc/api/include/torch/version.h" version_header)
if(EXISTS "${TORCH_ROOT}/include/torch/headeronly/version.h")
  file(READ "${TORCH_ROOT}/include/torch/headeronly/version.h" version_header)
endif()
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" isoshard_torch_version "${version_header}")

if(TARGET isoshard::torch)
  return()
endif()
add_library(isoshard::torch INTERFACE IMPORTED GLOBAL)
target_include_directories(isoshard::torch INTERFACE
  "${TORCH_ROOT}/include" "${TORCH_ROOT}/include/torch/csrc/api/include")
target_link_libraries(isoshard::torch INTERFACE "${TORCH_ROOT}/lib/libtorch_cpu.so" "${TORCH_ROOT}/lib/libc10.so")
set_target_properties(isoshard::torch PROPERTIES TORCH_ROOT "${TORCH_ROOT}")

# Lets a program use GPUs, if LibTorch is a CUDA build. No symbol leads the linker to that library.
function(isoshard_link_cuda program)
  get_target_property(root isoshard::torch TORCH_ROOT)
  if(EXISTS "${root}/lib/libtorch_cuda.so")
    target_link_libraries(${program} PRIVATE -Wl,--allow-shlib-undefined,--push-state,--no-as-needed
                          "${root}/lib/libtorch_cuda.so" -Wl,--pop-state)
  endif()
endfunction()

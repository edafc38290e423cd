find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB binding_sources CONFIGURE_DEPENDS *.cc)
Python_add_library(_C MODULE WITH_SOABI ${binding_sources})
# The engine's private headers are not on this target's path: it is a user of the public API like any other.
target_link_libraries(_C PRIVATE isoshard_engine "${TORCH_ROOT}/lib/libtorch_python.so")
set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON)

# LibTorch has no stable ABI, so the package records the torch that it was built for and checks it at import.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import runpy; print(runpy.run_path('${TORCH_ROOT}/version.py')['__version__'])"
  OUTPUT_VARIABLE torch_version OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${TORCH_ROOT}/version.py")

if(SKBUILD)
  set(package_folder "${CMAKE_CURRENT_BINARY_DIR}")
  install(TARGETS _C DESTINATION isoshard)
  install(FILES "${package_folder}/_built_for_torch.txt" DESTINATION isoshard)
else()
  set(package_folder "${PROJECT_SOURCE_DIR}/python/isoshard")
  set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package_folder}")
endif()
add_custom_command(TARGET _C POST_BUILD
  COMMAND "${CMAKE_COMMAND}" -E echo "${torch_version}" > "${package_folder}/_built_for_torch.txt")

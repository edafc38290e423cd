find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB binding_sources CONFIGURE_DEPENDS *.cc)
Python_add_library(_C MODULE WITH_SOABI ${binding_sources})
# The engine's private headers are not on this target's path: it is a user of the public API like any other.
target_link_libraries(_C PRIVATE isoshard_engine "${TORCH_ROOT}/lib/libtorch_python.so")
set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON)

# LibTorch has no stable ABI, so the extension lies in a folder that is named for the torch that it was built for.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import runpy, sys; print(runpy.run_path(sys.argv[1])['__version__'])"
          "${TORCH_ROOT}/version.py"
  OUTPUT_VARIABLE torch_version OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${TORCH_ROOT}/version.py")
set(extension_folder "isoshard/_builds/${torch_version}")

if(SKBUILD)
  install(TARGETS _C DESTINATION "${extension_folder}")
  # For `isoshard demo`.
  install(DIRECTORY "${PROJECT_SOURCE_DIR}/examples" DESTINATION isoshard FILES_MATCHING PATTERN "*.py" PATTERN cpp EXCLUDE
          PATTERN __pycache__ EXCLUDE)
else()
  set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/python/${extension_folder}")
endif()

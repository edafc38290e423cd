# The front end for torch::nn. It is a target of its own, since its headers are slow and Python does not need it.
file(GLOB module_sources CONFIGURE_DEPENDS *.cc)
add_library(isoshard STATIC ${module_sources})
add_library(isoshard::isoshard ALIAS isoshard)
target_link_libraries(isoshard PUBLIC isoshard_engine)
set_target_properties(isoshard PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

foreach(header algorithm.h common/error.h context.h rendezvous/store.h transport/device.h)
  file(CONFIGURE OUTPUT "stand_ins/gloo/${header}" CONTENT "#include \"libtorch/gloo_declarations/gloo.h\"\n")
endforeach()
target_include_directories(isoshard PRIVATE .. "${CMAKE_CURRENT_BINARY_DIR}/stand_ins")
target_compile_definitions(isoshard PRIVATE USE_C10D_GLOO)

# An accelerator without hardware: see timeline.h. tests/python/support/simulator.py loads it.
file(GLOB simulator_sources CONFIGURE_DEPENDS *.cc)
add_library(isoshard_simulator MODULE ${simulator_sources})
target_link_libraries(isoshard_simulator PRIVATE isoshard::torch)
target_compile_options(isoshard_simulator PRIVATE -O0)
set_target_properties(isoshard_simulator PROPERTIES UNITY_BUILD ON)

# `cmake --install`, for `find_package(isoshard)`.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/isoshard")
set_target_properties(isoshard_engine PROPERTIES EXPORT_NAME engine)
install(TARGETS isoshard isoshard_engine EXPORT isoshardTargets)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT isoshardTargets NAMESPACE isoshard:: DESTINATION "${package_folder}")

configure_file(cmake/isoshardConfig.cmake.in isoshardConfig.cmake @ONLY)
write_basic_package_version_file(isoshardConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/Torch.cmake "${PROJECT_BINARY_DIR}/isoshardConfig.cmake"
              "${PROJECT_BINARY_DIR}/isoshardConfigVersion.cmake" DESTINATION "${package_folder}")

find_package(JPEG QUIET)
find_package(PNG 1.6.31 QUIET)
find_path(EXIF_INCLUDE_DIR libexif/exif-data.h)
find_library(EXIF_LIBRARY exif)
if(NOT (JPEG_FOUND AND PNG_FOUND AND EXIF_INCLUDE_DIR AND EXIF_LIBRARY))
  message(STATUS "The example is not built. It needs libjpeg-dev, libpng-dev and libexif-dev.")
  return()
endif()

add_library(deploycc_example OBJECT find_images.cpp main.cpp read_picture.cpp results.cpp)
set_target_properties(deploycc_example PROPERTIES CXX_VISIBILITY_PRESET default)  # Tests call its `main`.
target_include_directories(deploycc_example SYSTEM PRIVATE "${EXIF_INCLUDE_DIR}")
target_link_libraries(deploycc_example PUBLIC deploycc::deploycc JPEG::JPEG PNG::PNG "${EXIF_LIBRARY}"
                                              nlohmann_json::nlohmann_json)

add_executable(deploycc_predict)
target_link_libraries(deploycc_predict PRIVATE deploycc_example)
file(RELATIVE_PATH to_libraries "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
set_target_properties(deploycc_predict PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin"
                                                  INSTALL_RPATH "$ORIGIN/${to_libraries}")
install(TARGETS deploycc_predict)

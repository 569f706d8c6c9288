# deploycc's C++ libraries. docs/cpp.md says what each is for, and what building it needs.
cmake_minimum_required(VERSION 3.21)

# The sources are beside the Python package in a checkout, and inside it in a wheel.
find_file(package_init __init__.py PATHS "${CMAKE_CURRENT_LIST_DIR}/../deploycc" "${CMAKE_CURRENT_LIST_DIR}/.."
          NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
set(version 0)
if(package_init)
  file(STRINGS "${package_init}" version REGEX "^__version__")
  string(REGEX MATCH "[0-9]+(\\.[0-9]+)*" version "${version}")
endif()
project(deploycc VERSION ${version} LANGUAGES CXX)

option(DEPLOYCC_RUNTIME "Build the runtime library, and not only the plugin libraries" ON)
option(DEPLOYCC_REQUIRE_TENSORRT "Fail, and do not build the rest, if TensorRT's headers are not found" OFF)
option(DEPLOYCC_TESTS "Build the tests, in a checkout" ${PROJECT_IS_TOP_LEVEL})
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
set(CMAKE_INSTALL_LIBDIR lib CACHE PATH "Where libraries are installed")
# Without fused multiply-adds, an image's resized size rounds as it does in Python.
add_compile_options(-Wall -Wextra -Wpedantic -Wconversion -Wshadow -ffp-contract=off)

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(GNUInstallDirs)
find_package(Threads REQUIRED)
find_package(TensorRT)
find_package(nlohmann_json 3.9 QUIET)
if(NOT nlohmann_json_FOUND)
  message(FATAL_ERROR "nlohmann/json was not found. Install nlohmann-json3-dev, or set CMAKE_PREFIX_PATH.")
endif()

# A shared library that exports only its interface.
function(deploycc_library name kind)
  add_library(${name} ${kind} ${ARGN})
  set(exports "${PROJECT_SOURCE_DIR}/cmake/exports.map")
  target_link_options(${name} PRIVATE "LINKER:--version-script=${exports}" LINKER:--no-undefined)
  set_target_properties(${name} PROPERTIES LINK_DEPENDS "${exports}")
endfunction()

# Reading and launching plans.
add_library(deploycc_plans STATIC src/plans/driver.cpp src/plans/json.cpp src/plans/launcher.cpp src/plans/plan.cpp
                                  src/plans/read_plan.cpp)
target_include_directories(deploycc_plans PUBLIC include src)
target_link_libraries(deploycc_plans PUBLIC nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})

if(TensorRT_FOUND)
  add_library(deploycc_plugin STATIC src/tensorrt/plugin.cpp)
  target_include_directories(deploycc_plugin PUBLIC src/tensorrt/no_toolkit)
  target_link_libraries(deploycc_plugin PUBLIC deploycc_plans TensorRT::headers)

  deploycc_library(deploycc_plugins MODULE src/tensorrt/plugin_library.cpp)
  deploycc_library(deploycc_register MODULE src/tensorrt/register.cpp)
  target_link_libraries(deploycc_plugins PRIVATE deploycc_plugin)
  target_link_libraries(deploycc_register PRIVATE deploycc_plugin)
  target_link_options(deploycc_register PRIVATE LINKER:-z,nodelete)  # TensorRT's registry points into it.
  install(TARGETS deploycc_plugins deploycc_register LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
elseif(DEPLOYCC_REQUIRE_TENSORRT)
  message(FATAL_ERROR "The plugin libraries need TensorRT's headers, which its Python packages lack. "
                      "Set TENSORRT_ROOT to the folder of TensorRT's SDK.")
else()
  message(STATUS "No TensorRT headers, so the plugin libraries are not built. Set TENSORRT_ROOT.")
endif()

if(NOT DEPLOYCC_RUNTIME)
  return()
endif()

find_package(OpenSSL QUIET COMPONENTS Crypto)
if(NOT OpenSSL_FOUND)
  message(FATAL_ERROR "OpenSSL was not found. Install libssl-dev, or set CMAKE_PREFIX_PATH.")
endif()
deploycc_library(deploycc SHARED src/runtime/bundle.cpp src/runtime/context.cpp src/runtime/gpu.cpp
                                 src/runtime/model.cpp src/runtime/runner.cpp)
add_library(deploycc::deploycc ALIAS deploycc)
target_include_directories(deploycc PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_compile_features(deploycc PUBLIC cxx_std_17)
target_link_libraries(deploycc PRIVATE deploycc_plans OpenSSL::Crypto)
set_target_properties(deploycc PROPERTIES SOVERSION "${PROJECT_VERSION}")

include(CMakePackageConfigHelpers)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/deploycc")
write_basic_package_version_file(deployccConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS deploycc EXPORT deploycc INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT deploycc NAMESPACE deploycc:: FILE deployccConfig.cmake DESTINATION "${package_dir}")
install(FILES "${PROJECT_BINARY_DIR}/deployccConfigVersion.cmake" DESTINATION "${package_dir}")

if(TensorRT_FOUND)
  add_library(deploycc_engine OBJECT src/tensorrt/engine.cpp)
  target_link_libraries(deploycc_engine PUBLIC deploycc_plugin)
endif()
if(TARGET TensorRT::library)
  message(STATUS "Engines will run with ${TensorRT_LIBRARY}")
  deploycc_library(deploycc_${TensorRT_KIND} MODULE)
  target_link_libraries(deploycc_${TensorRT_KIND} PRIVATE deploycc_engine TensorRT::library)
  set_target_properties(deploycc_${TensorRT_KIND} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS deploycc_${TensorRT_KIND} LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
else()
  message(STATUS "No TensorRT library, so the runtime gets no module to run engines with. Set TENSORRT_ROOT.")
endif()

add_subdirectory(example)

if(DEPLOYCC_TESTS AND EXISTS "${PROJECT_SOURCE_DIR}/../tests/plugins/CMakeLists.txt")
  enable_testing()
  add_subdirectory(../tests/plugins tests)
endif()

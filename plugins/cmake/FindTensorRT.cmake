# Finds TensorRT or TensorRT-RTX under TENSORRT_ROOT, or if that is not set on the system.
#
#   TensorRT_FOUND      Whether its headers were found.
#   TensorRT_KIND       tensorrt or tensorrt_rtx, as in a bundle's manifest.
#   TensorRT::headers   The headers alone.
#   TensorRT::library   Only if the library of the headers' major version was found too.

set(TENSORRT_ROOT "$ENV{TENSORRT_ROOT}" CACHE PATH "Folders with TensorRT's headers and libraries")
if(TENSORRT_ROOT)
  set(places PATHS ${TENSORRT_ROOT} NO_DEFAULT_PATH)
else()
  set(places "")
endif()

# Not cached, so that changing TENSORRT_ROOT takes effect.
find_path(TensorRT_INCLUDE_DIR NvInferRuntime.h ${places} NO_CACHE
          PATH_SUFFIXES include "include/${CMAKE_LIBRARY_ARCHITECTURE}")

if(TensorRT_INCLUDE_DIR)
  file(READ "${TensorRT_INCLUDE_DIR}/NvInferVersion.h" defines)
  if(defines MATCHES "#define TRT_MAJOR_RTX +([0-9]+)")
    set(TensorRT_KIND tensorrt_rtx)
    set(names "libtensorrt_rtx.so.${CMAKE_MATCH_1}")
  elseif(defines MATCHES "#define (TRT_MAJOR_ENTERPRISE|NV_TENSORRT_MAJOR) +([0-9]+)")
    set(TensorRT_KIND tensorrt)
    set(names "libnvinfer.so.${CMAKE_MATCH_2}" "libnvinfer_lean.so.${CMAKE_MATCH_2}")
  endif()
  add_library(TensorRT::headers INTERFACE IMPORTED)
  target_include_directories(TensorRT::headers INTERFACE "${TensorRT_INCLUDE_DIR}")

  # By versioned name, which is all that the Python wheels have. -DTensorRT_LIBRARY=FILE overrides it.
  find_library(TensorRT_LIBRARY NAMES ${names} ${places} NO_CACHE
               PATH_SUFFIXES lib lib64 "lib/${CMAKE_LIBRARY_ARCHITECTURE}")
  if(TensorRT_LIBRARY)
    add_library(TensorRT::library SHARED IMPORTED)
    set_target_properties(TensorRT::library PROPERTIES IMPORTED_LOCATION "${TensorRT_LIBRARY}")
  endif()
elseif(TENSORRT_ROOT)
  message(FATAL_ERROR "TENSORRT_ROOT is ${TENSORRT_ROOT}, which has no NvInferRuntime.h. Name TensorRT's SDK folder.")
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(TensorRT REQUIRED_VARS TensorRT_INCLUDE_DIR TensorRT_KIND)

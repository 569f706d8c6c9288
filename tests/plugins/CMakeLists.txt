# plugins/CMakeLists.txt adds this folder. ctest runs what is in native/; pytest drives `probe` and `stand_in`.
enable_language(C)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
set(sources "${PROJECT_SOURCE_DIR}/src")
add_compile_options(-O0)

# The readers need no TensorRT, and are compiled again with the sanitizers.
set(sanitize -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
add_library(sanitized_readers STATIC "${sources}/plans/json.cpp" "${sources}/plans/plan.cpp"
                                     "${sources}/plans/read_plan.cpp" "${sources}/runtime/bundle.cpp")
set_target_properties(sanitized_readers PROPERTIES UNITY_BUILD ON)  # Most of each file is nlohmann/json.
target_include_directories(sanitized_readers PUBLIC "${sources}" "${PROJECT_SOURCE_DIR}/include")
target_compile_definitions(sanitized_readers PUBLIC _GLIBCXX_ASSERTIONS)
target_compile_options(sanitized_readers PUBLIC ${sanitize})
target_link_options(sanitized_readers PUBLIC ${sanitize})
target_link_libraries(sanitized_readers PUBLIC nlohmann_json::nlohmann_json OpenSSL::Crypto)
foreach(program test_readers fuzz_readers)
  add_executable(${program} native/${program}.cpp)
  target_link_libraries(${program} PRIVATE sanitized_readers)
endforeach()
add_test(NAME readers COMMAND test_readers)
add_test(NAME fuzzed_readers COMMAND fuzz_readers 200)

add_test(NAME install COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --prefix installed)
add_test(NAME find_package
         COMMAND "${CMAKE_CTEST_COMMAND}" --build-and-test "${CMAKE_CURRENT_SOURCE_DIR}/native/consumer" consumer
                 --build-generator "${CMAKE_GENERATOR}"
                 --build-options "-DCMAKE_PREFIX_PATH=${CMAKE_CURRENT_BINARY_DIR}/installed"
                 --test-command consumer)
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(find_package PROPERTIES FIXTURES_REQUIRED installed
                                             PASS_REGULAR_EXPRESSION "bundle is not a bundle.*deploycc compile")

deploycc_library(probe MODULE native/probe.cpp)
target_link_libraries(probe PRIVATE deploycc_plans deploycc)

# Once it is loaded, its soname makes the runtime take it for the module that runs TensorRT-RTX's engines.
deploycc_library(stand_in MODULE native/stand_in_engine.cpp)
target_link_libraries(stand_in PRIVATE deploycc_plans)
target_link_options(stand_in PRIVATE LINKER:-soname,libdeploycc_tensorrt_rtx.so)

if(TARGET deploycc_example)
  add_library(example MODULE)
  target_link_libraries(example PRIVATE deploycc_example)
endif()

if(TensorRT_FOUND)
  # The stand-in then lies below the real module's code, and not in its place.
  target_sources(stand_in PRIVATE native/stand_in_tensorrt.cpp)
  target_compile_definitions(stand_in PRIVATE BELOW_TENSORRT)
  target_link_libraries(stand_in PRIVATE deploycc_engine)

  target_sources(probe PRIVATE native/probe_plugin.cpp)
  target_link_libraries(probe PRIVATE deploycc_plugin)

  add_library(driver SHARED ../support/libcuda.c)
  set_target_properties(driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 COMPILE_OPTIONS -w)
  add_executable(test_plugin native/test_plugin.cpp)
  target_include_directories(test_plugin PRIVATE "${sources}" "${PROJECT_SOURCE_DIR}/include"
                                                 "${sources}/tensorrt/no_toolkit")
  target_link_libraries(test_plugin PRIVATE driver TensorRT::headers ${CMAKE_DL_LIBS})
  add_test(NAME plugin COMMAND test_plugin "$<TARGET_FILE:deploycc_plugins>")
else()
  add_test(NAME plugin COMMAND "${CMAKE_COMMAND}" -E echo "unverified: no TensorRT headers")
  set_tests_properties(plugin PROPERTIES SKIP_REGULAR_EXPRESSION unverified)
endif()

# A user's project. It sees only the installed package.
cmake_minimum_required(VERSION 3.16)
project(consumer LANGUAGES CXX)

find_package(deploycc REQUIRED)
add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE deploycc::deploycc)
target_link_options(consumer PRIVATE LINKER:--as-needed)

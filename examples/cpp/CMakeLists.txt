cmake_minimum_required(VERSION 3.24)
project(gpt LANGUAGES CXX)

find_package(isoshard REQUIRED)
add_executable(gpt train.cc)
target_link_libraries(gpt PRIVATE isoshard::isoshard)
isoshard_link_cuda(gpt)

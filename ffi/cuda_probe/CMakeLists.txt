# Builds the smallest kernel as all will be built, to learn whether this nvcc can.
cmake_minimum_required(VERSION 3.25)
project(cuda_probe LANGUAGES CUDA)
add_library(probe OBJECT ../gpu/ops/self_test.cu)
target_include_directories(probe PRIVATE ..)
target_compile_options(probe PRIVATE -std=c++20 --expt-relaxed-constexpr)

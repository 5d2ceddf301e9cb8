cmake_minimum_required(VERSION 3.26)
project(gnnlayers LANGUAGES NONE)

# For AUTO, build_support/backend.py starts again without a module that fails to build.
set(GNNLAYERS_CPU AUTO CACHE STRING "Build the CPU module: ON, AUTO, or OFF for pure Python")
set(GNNLAYERS_CUDA AUTO CACHE STRING "Build the CUDA module: ON, OFF, or AUTO (if nvcc is found)")
set(GNNLAYERS_CUDA_ARCHS AUTO CACHE STRING "Compute capabilities, as in 80,90, or AUTO")

# An editable install reads the checkout's own configs and headers.
if(NOT SKBUILD_STATE STREQUAL editable)
  install(DIRECTORY configs DESTINATION gnnlayers)
  # NVRTC compiles these with each generated functor.
  install(FILES csrc/common/base.h csrc/common/csr.h DESTINATION gnnlayers/csrc/common)
  install(FILES csrc/cuda/edge_program.cuh csrc/cuda/formulas.cuh csrc/cuda/row_loop.cuh
                csrc/cuda/warp.cuh
          DESTINATION gnnlayers/csrc/cuda)
endif()
if(NOT GNNLAYERS_CPU)
  return()
endif()

enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimization could move code across the borders between instruction sets.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
include_directories(csrc)

add_library(binding OBJECT csrc/binding/kernels.cpp csrc/binding/live_rows.cpp
            csrc/binding/batches.cpp csrc/binding/sampling.cpp)
target_link_libraries(binding PRIVATE pybind11::module)
# Most of their time to compile is pybind11's.
set_target_properties(binding PROPERTIES UNITY_BUILD ON)

include(csrc/cpu.cmake)
if(GNNLAYERS_CUDA)
  include(csrc/cuda.cmake)
endif()

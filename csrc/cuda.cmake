# gnnlayers._backend._cuda

find_program(nvcc_on_path nvcc PATHS ENV PATH NO_DEFAULT_PATH NO_CACHE)
if(NOT nvcc_on_path AND NOT DEFINED ENV{CUDACXX})
  # NVIDIA's packages from PyPI, which build_support/backend.py asks for.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.metadata as m; print(m.distribution('nvidia-cuda-nvcc').locate_file('nvidia/cu13'))"
    OUTPUT_VARIABLE toolkit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(toolkit)
    set(CMAKE_CUDA_COMPILER ${toolkit}/bin/nvcc)
    # This nvcc looks for its libraries in lib64.
    set(CMAKE_CUDA_FLAGS_INIT -L${toolkit}/lib)
    link_directories(${toolkit}/lib)
  endif()
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  if(NOT GNNLAYERS_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "GNNLAYERS_CUDA is on, but nvcc was not found: set PATH or CUDACXX")
  endif()
  message(STATUS "nvcc was not found: building for the CPU only")
  return()
endif()

# By default, build for this machine's GPUs; without one, for Ampere and Hopper.
set(archs ${GNNLAYERS_CUDA_ARCHS})
if(archs STREQUAL AUTO)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" archs "${capabilities}")
  list(TRANSFORM archs REPLACE "\\." "")
  list(FILTER archs EXCLUDE REGEX "^([0-6].|7[0-4])$")
  if(NOT archs)
    set(archs 80 90)
  endif()
  # A GPU that this nvcc does not know gets the PTX of the newest earlier one.
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE listed)
  string(REGEX MATCHALL "[0-9]+" known "${listed}")
  list(SORT known COMPARE NATURAL ORDER DESCENDING)
  set(wanted ${archs})
  set(archs)
  foreach(gpu IN LISTS wanted)
    foreach(arch IN LISTS known)
      if(arch LESS_EQUAL gpu)
        list(APPEND archs ${arch})
        break()
      endif()
    endforeach()
  endforeach()
endif()
string(REPLACE "." "" archs "${archs}")
string(REGEX MATCHALL "[0-9]+[af]?" archs "${archs}")
list(REMOVE_DUPLICATES archs)
list(SORT archs COMPARE NATURAL)
list(JOIN archs " sm_" arch_names)
# The newest also goes in as PTX, which later GPUs compile for themselves.
list(GET archs -1 newest)
string(REGEX MATCH "[0-9]+" newest ${newest})
list(TRANSFORM archs APPEND -real)
set(CMAKE_CUDA_ARCHITECTURES ${archs} ${newest}-virtual)

set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('cutlass_library').submodule_search_locations[0])"
  OUTPUT_VARIABLE cutlass OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(cuda_kernels OBJECT
  csrc/cuda/spmm.cu csrc/cuda/build_csr.cu csrc/cuda/sddmm.cu csrc/cuda/spgemm.cu
  csrc/cuda/rspmm.cu csrc/cuda/attention/kernel.cu csrc/cuda/norm.cu csrc/cuda/indices.cu
  csrc/cuda/device.cu csrc/cuda/batch_norm.cu csrc/cuda/live_rows.cu
  csrc/cuda/gather_graphs.cu csrc/cuda/graph_norm.cu csrc/cuda/sample_neighbors.cu
  csrc/cuda/segment_matmul/dispatch.cu csrc/cuda/segment_matmul/split_tf32.cu csrc/cuda/segment_matmul/tf32.cu
  csrc/cuda/segment_matmul/float16.cu csrc/cuda/segment_matmul/bfloat16.cu
  csrc/cuda/segment_matmul/float32.cu csrc/cuda/segment_matmul/float64.cu)
add_library(cuda_options INTERFACE)
target_include_directories(cuda_options SYSTEM INTERFACE ${cutlass}/source/include)
target_compile_options(cuda_options INTERFACE --expt-relaxed-constexpr -Xfatbin=-compress-all)
if(MSVC)
  target_compile_options(cuda_options INTERFACE -Xcompiler=/Zc:__cplusplus,/Zc:preprocessor,/bigobj)
endif()
target_link_libraries(cuda_kernels PRIVATE cuda_options)
set_source_files_properties(csrc/cuda/device.cu PROPERTIES COMPILE_DEFINITIONS
                            "GNN_CUDA_ARCHS=\"sm_${arch_names} and PTX\"")

pybind11_add_module(_cuda csrc/binding/cuda.cpp)
target_link_libraries(_cuda PRIVATE binding cuda_kernels)
if(archs MATCHES "(^|;)90a?-")
  add_library(hopper_kernels OBJECT csrc/cuda/segment_matmul/hopper.cu)
  set_target_properties(hopper_kernels PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(hopper_kernels PRIVATE cuda_options)
  set_source_files_properties(csrc/cuda/segment_matmul/dispatch.cu PROPERTIES COMPILE_DEFINITIONS GNN_HOPPER)
  target_link_libraries(_cuda PRIVATE hopper_kernels)
endif()
# The static runtime's symbols stay private, so that they never meet those of torch's own.
if(LINUX)
  target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
endif()
install(TARGETS _cuda DESTINATION gnnlayers/_backend)

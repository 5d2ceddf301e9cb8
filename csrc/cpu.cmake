# gnnlayers._backend._cpu

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang|IntelLLVM")
  message(FATAL_ERROR "The CPU kernels need GCC's vector types. On Windows, set CXX=clang-cl.")
endif()

# Of flags as GCC spells them.
function(set_flags name)
  if(MSVC)
    list(TRANSFORM ARGN PREPEND /clang:)
  endif()
  set(${name} ${ARGN} PARENT_SCOPE)
endfunction()

pybind11_add_module(_cpu csrc/binding/cpu.cpp csrc/binding/edge_program.cpp
                    csrc/cpu/build_csr.cpp csrc/cpu/host.cpp csrc/cpu/indices.cpp csrc/cpu/isa.cpp
                    csrc/cpu/parallel.cpp)
find_package(Threads REQUIRED)
set_flags(common_flags -fopenmp-simd -Wall)
if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
  list(APPEND common_flags -Wno-unused-lambda-capture -Wno-pass-failed)
endif()
target_compile_options(_cpu PRIVATE ${common_flags})
target_link_libraries(_cpu PRIVATE binding Threads::Threads)
install(TARGETS _cpu DESTINATION gnnlayers/_backend)

function(add_instruction_set name)
  add_library(${name} OBJECT csrc/cpu/attention.cpp csrc/cpu/sddmm.cpp csrc/cpu/segment_matmul.cpp
              csrc/cpu/norm.cpp csrc/cpu/spmm.cpp csrc/cpu/rspmm.cpp csrc/cpu/edge_program.cpp)
  target_compile_definitions(${name} PRIVATE GNN_ISA=${name})
  # Without trapping math, loops that select between two values vectorize.
  set_flags(flags -ffp-contract=fast -fno-trapping-math ${ARGN})
  target_compile_options(${name} PRIVATE ${common_flags} ${flags})
  target_link_libraries(_cpu PRIVATE ${name})
endfunction()

# Its passes have to round a message alike, to find the ties.
set_flags(exact_flags -ffp-contract=off -fno-math-errno)
set_source_files_properties(csrc/cpu/rspmm.cpp PROPERTIES COMPILE_OPTIONS "${exact_flags}")
# Or a square root would not vectorize.
set_flags(root_flags -fno-math-errno)
set_source_files_properties(csrc/cpu/edge_program.cpp PROPERTIES COMPILE_OPTIONS "${root_flags}")
# Or GCC makes a call of each row's short copy or fill, which takes longer than the loop.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set_source_files_properties(csrc/cpu/spmm.cpp csrc/cpu/sddmm.cpp PROPERTIES COMPILE_OPTIONS
                              -fno-tree-loop-distribute-patterns)
endif()

# The baseline comes first: of an inline function that several sets emit, the linker keeps the first.
add_instruction_set(baseline)
target_sources(baseline PRIVATE csrc/cpu/batch_norm.cpp csrc/cpu/live_rows.cpp csrc/cpu/spgemm.cpp
               csrc/cpu/gather_graphs.cpp csrc/cpu/graph_norm.cpp csrc/cpu/sample_neighbors.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES arm64)
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 ${avx2_flags})
  add_instruction_set(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl
                      -mprefer-vector-width=512)
  target_compile_definitions(_cpu PRIVATE GNN_X86)
endif()

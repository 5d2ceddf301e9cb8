# gnnlayers._backend._cpu

pybind11_add_module(_cpu csrc/binding/cpu.cpp csrc/cpu/build_csr.cpp csrc/cpu/host.cpp
                    csrc/cpu/indices.cpp csrc/cpu/isa.cpp)
target_link_libraries(_cpu PRIVATE binding)
install(TARGETS _cpu DESTINATION gnnlayers/_backend)

# The module shares the OpenMP runtime that torch has loaded. On macOS it would get a second one,
# so it stays single-threaded there.
add_library(threads INTERFACE)
target_compile_options(threads INTERFACE -fopenmp-simd -Wall)
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND AND NOT APPLE)
  target_link_libraries(threads INTERFACE OpenMP::OpenMP_CXX)
endif()
target_link_libraries(_cpu PRIVATE threads)

function(add_instruction_set name)
  add_library(${name} OBJECT csrc/cpu/attention.cpp csrc/cpu/sddmm.cpp csrc/cpu/segment_matmul.cpp
              csrc/cpu/norm.cpp csrc/cpu/spmm.cpp csrc/cpu/rspmm.cpp)
  target_compile_definitions(${name} PRIVATE GNN_ISA=${name})
  # Without trapping math, loops that select between two values vectorize.
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-trapping-math ${ARGN})
  target_link_libraries(${name} PRIVATE threads)
  target_link_libraries(_cpu PRIVATE ${name})
endfunction()

# Its passes have to round a message alike, to find the ties.
set_source_files_properties(csrc/cpu/rspmm.cpp PROPERTIES COMPILE_OPTIONS
                            "-ffp-contract=off;-fno-math-errno")

# The baseline comes first: of an inline function that several sets emit, the linker keeps the first.
add_instruction_set(baseline)
target_sources(baseline PRIVATE csrc/cpu/batch_norm.cpp csrc/cpu/live_rows.cpp csrc/cpu/spgemm.cpp
               csrc/cpu/gather_graphs.cpp csrc/cpu/graph_norm.cpp csrc/cpu/sample_neighbors.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 ${avx2_flags})
  add_instruction_set(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl
                      -mprefer-vector-width=512)
  target_compile_definitions(_cpu PRIVATE GNN_X86)
endif()

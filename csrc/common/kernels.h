// The kernels. Each device's module defines all of them, and one binding serves both.
#pragma once

#include "common/attend.h"
#include "common/edges.h"
#include "common/group.h"
#include "common/indices.h"
#include "common/matmul.h"
#include "common/norm.h"
#include "common/relate.h"
#include "common/sparse_product.h"

namespace gnnlayers {

void copy_indices(const CopyArgs& args, const Context& context);
void checksum(const ChecksumArgs& args, const Context& context);
void add_loops(const LoopArgs& args, const Context& context);
void sort(const SortArgs& args, const Context& context);
void group(const GroupArgs& args, const Context& context);
void reduce(const ReduceArgs& args, const Context& context);
void map(const MapArgs& args, const Context& context);
void attend(const AttendArgs& args, const Context& context);
void relate(const RelateArgs& args, const Context& context);
void normalise(const NormArgs& args, const Context& context);
void typed_matmul(const MatmulArgs& args, const Context& context);
void weight_gradient(const MatmulArgs& args, const Context& context);
void product_pattern(const PatternArgs& args, const Context& context);
void sparse_product(const SparseProductArgs& args, const Context& context);

}  // namespace gnnlayers

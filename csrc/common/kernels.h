// The kernels. Each device's module defines all of them, and one binding serves both.
#pragma once

#include "common/attention.h"
#include "common/build_csr.h"
#include "common/context.h"
#include "common/indices.h"
#include "common/join_edges.h"
#include "common/messages.h"
#include "common/norm.h"
#include "common/rspmm.h"
#include "common/segment_matmul.h"
#include "common/spgemm.h"

namespace gnnlayers {

void checksum(const ChecksumArgs& args, const Context& context);
void sort(const SortArgs& args, const Context& context);
void build_csr(const BuildCsrArgs& args, const Context& context);
void join_edges(const JoinEdgesArgs& args, const Context& context);
// Waits for a build's range check, and says whether that proves all edges to be in range.
bool is_in_range(int64_t ticket);
// Whether a sort has finished, and found every row to be one chunk. It never waits.
bool is_unsplit(int64_t ticket);

void spmm(const SpmmArgs& args, const Context& context);
void sddmm(const SddmmArgs& args, const Context& context);
void attention(const AttentionArgs& args, const Context& context);
void rspmm(const RspmmArgs& args, const Context& context);
void layer_norm(const NormArgs& args, const Context& context);
void segment_matmul(const MatmulArgs& args, const Context& context);
void weight_gradient(const MatmulArgs& args, const Context& context);
void spgemm_pattern(const PatternArgs& args, const Context& context);
void spgemm(const SpgemmArgs& args, const Context& context);

}  // namespace gnnlayers

// Which tile serves which width. The narrowest fits every supported device.
#pragma once

#include "cuda/matmul/gradient.cuh"
#include "cuda/matmul/product.cuh"
#include "cuda/matmul/variants.h"

namespace gnnlayers::cuda {

// Whether `width` fills more than half of its last tile, or three quarters of all.
inline bool fills(int width, int tile) {
  const int64_t spare = divide_up(width, tile) * tile - width;
  return width > 0 && (2 * spare < tile || 3 * spare <= width);
}

inline int gradient_width(const MatmulProblem* problems, int count) {
  int width = 0;
  for (int i = 0; i < count; ++i) width = greater(width, lesser(problems[i].k, problems[i].n));
  return width;
}

template <class... Shapes>
struct WidestFirst {
  // Calls try_launch with the tiles that `width` fills, until one fits the device.
  template <class TryLaunch>
  static void launch(int width, TryLaunch try_launch) {
    constexpr int kNarrowest = std::min({Shapes::kN...});
    if (!(((Shapes::kN == kNarrowest || fills(width, Shapes::kN)) && try_launch(Shapes{})) ||
          ...)) {
      throw std::runtime_error("gnnlayers: the device has too little shared memory");
    }
  }
};

template <Math kMath>
struct Tiles;

template <>
struct Tiles<Math::kHalf> {
  using Product = WidestFirst<TileShape<64, 128, 64, 2, 4, 4, 2>, TileShape<64, 64, 64, 2, 2, 4, 3>,
                              TileShape<128, 32, 32, 4, 1, 4, 4>>;
  using Gradient =
      WidestFirst<TileShape<128, 128, 64, 4, 2, 3, 2>, TileShape<64, 64, 64, 2, 2, 4, 3>,
                  TileShape<32, 32, 128, 2, 2, 3, 3>>;
};

template <>
struct Tiles<Math::kTf32> {
  using Product = WidestFirst<TileShape<64, 128, 32, 2, 4, 4, 2>, TileShape<64, 64, 32, 2, 2, 4, 3>,
                              TileShape<64, 32, 32, 4, 1, 4, 4>>;
  using Gradient =
      WidestFirst<TileShape<128, 128, 32, 4, 2, 3, 2>, TileShape<64, 64, 32, 2, 2, 4, 3>,
                  TileShape<32, 32, 64, 2, 2, 3, 3>>;
};

template <>
struct Tiles<Math::kSplitTf32> {
  using Product = Tiles<Math::kTf32>::Product;
  using Gradient =
      WidestFirst<TileShape<128, 128, 32, 4, 4, 4, 1>, TileShape<64, 64, 32, 2, 2, 4, 3>,
                  TileShape<32, 32, 64, 2, 2, 3, 3>>;
};

template <>
struct Tiles<Math::kScalar> {
  using Product = WidestFirst<TileShape<64, 32, 16, 2, 2, 4, 3>>;
  using Gradient = WidestFirst<TileShape<64, 32, 16, 2, 2, 4, 3>>;
};

template <class T, Math kMath>
void product(const MatmulProblem* problems, int count, const Context& context) {
  int width = 0;
  for (int i = 0; i < count; ++i) width = greater(width, problems[i].n);
  Tiles<kMath>::Product::launch(width, [&](auto shape) {
    using Shape = decltype(shape);
    const auto with = [&](auto transposed) {
      constexpr bool kTransposed = decltype(transposed)::value;
      constexpr int kBytes = Shape::kStages * sizeof(ProductStage<T, Shape, kTransposed>);
      return launch_product<product_kernel<T, kMath, Shape, kTransposed>, Shape, kBytes>(
          problems, count, context);
    };
    return weight_transposed(*problems) ? with(std::true_type{}) : with(std::false_type{});
  });
}

template <class T, Math kMath>
void gradient(const MatmulProblem* problems, int count, const Context& context) {
  Tiles<kMath>::Gradient::launch(gradient_width(problems, count), [&](auto shape) {
    using Shape = decltype(shape);
    return launch_gradient<T, TileSums<T, kMath, Shape>, Shape>(problems, count, context);
  });
}

template <class T, Math kMath>
constexpr MatmulVariant kVariant{product<T, kMath>, gradient<T, kMath>};

}  // namespace gnnlayers::cuda

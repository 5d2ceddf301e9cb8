// Which tile serves which width. Where two are as wide, the second is for devices with 99 KB of
// shared memory. The narrowest fits 64 KB.
#pragma once

#include "cuda/segment_matmul/gradient.cuh"
#include "cuda/segment_matmul/product.cuh"
#include "cuda/segment_matmul/variants.h"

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

// A weight gradient's tile, and how many warps share its rows for the gradient of x.
template <class GradientShape, int WarpsM>
struct Shared : GradientShape {
  using Shape = GradientShape;
  static constexpr int kWarpsM = WarpsM;
};

template <class... Shapes>
struct NarrowestFirst {
  // Calls try_launch with the first tile that holds n columns, if k fills it. False if none ran.
  template <class TryLaunch>
  static bool launch(int k, int n, TryLaunch try_launch) {
    int narrower = 0;
    const auto suits = [&](int m, int width) {
      const bool first = narrower == 0, holds = narrower < n && n <= width;
      narrower = width;
      return holds && (first || fills(k, m));
    };
    return ((suits(Shapes::kM, Shapes::kN) && try_launch(Shapes{})) || ...);
  }
};

template <Math kMath, int kElementBytes>
struct Tiles;

template <>
struct Tiles<Math::kHalf, 2> {
  using Product =
      WidestFirst<TileShape<64, 128, 128, 2, 4, 2, 2>, TileShape<64, 128, 64, 2, 4, 2, 2>,
                  TileShape<64, 64, 64, 2, 2, 4, 3>, TileShape<128, 32, 32, 4, 1, 4, 4>>;
  using Gradient =
      WidestFirst<TileShape<128, 128, 64, 4, 2, 3, 2>, TileShape<128, 128, 32, 4, 2, 3, 2>,
                  TileShape<64, 64, 64, 2, 2, 4, 3>, TileShape<32, 32, 128, 2, 2, 3, 3>>;
  using Both = NarrowestFirst<Shared<TileShape<32, 32, 128, 2, 2, 3, 3>, 4>,
                              Shared<TileShape<64, 64, 64, 2, 2, 3, 3>, 2>,
                              Shared<TileShape<128, 128, 64, 4, 2, 3, 1>, 2>>;
};

template <>
struct Tiles<Math::kTf32, 4> {
  using Product =
      WidestFirst<TileShape<64, 128, 64, 2, 4, 2, 2>, TileShape<64, 128, 32, 2, 4, 3, 2>,
                  TileShape<64, 64, 32, 2, 2, 4, 3>, TileShape<64, 32, 32, 4, 1, 4, 4>>;
  using Gradient =
      WidestFirst<TileShape<128, 128, 32, 4, 2, 3, 2>, TileShape<128, 128, 32, 4, 2, 2, 2>,
                  TileShape<64, 64, 32, 2, 2, 4, 3>, TileShape<32, 32, 64, 2, 2, 3, 3>>;
  using Both = NarrowestFirst<Shared<TileShape<32, 32, 64, 2, 2, 2, 4>, 4>,
                              Shared<TileShape<64, 64, 32, 2, 2, 2, 4>, 2>,
                              Shared<TileShape<128, 128, 64, 4, 2, 2, 1>, 2>>;
};

template <>
struct Tiles<Math::kSplitTf32, 4> {
  using Product = WidestFirst<TileShape<64, 128, 32, 2, 4, 4, 2>, TileShape<64, 64, 32, 2, 2, 4, 3>,
                              TileShape<64, 32, 32, 4, 1, 2, 6>>;
  using Gradient =
      WidestFirst<TileShape<128, 128, 32, 4, 4, 4, 1>, TileShape<64, 64, 32, 2, 2, 4, 3>,
                  TileShape<32, 32, 64, 2, 2, 3, 3>>;
  // Wider ones are bound by their arithmetic.
  using Both = NarrowestFirst<Shared<TileShape<32, 32, 64, 2, 2, 2, 4>, 4>,
                              Shared<TileShape<64, 64, 32, 2, 2, 2, 4>, 2>>;
};

template <>
struct Tiles<Math::kScalar, 4> {
  using Product = WidestFirst<TileShape<64, 128, 16, 2, 2, 2, 3>, TileShape<64, 64, 16, 2, 2, 2, 4>,
                              TileShape<64, 32, 16, 4, 1, 2, 4>>;
  using Gradient = Product;
  using Both = NarrowestFirst<>;
};

template <>
struct Tiles<Math::kScalar, 8> {
  using Product = WidestFirst<TileShape<64, 32, 16, 2, 2, 4, 3>>;
  using Gradient = WidestFirst<TileShape<64, 32, 16, 2, 2, 4, 3>>;
  using Both = NarrowestFirst<>;
};

template <class T, Math kMath>
void product(const MatmulProblem* problems, int count, const Context& context) {
  int width = 0;
  for (int i = 0; i < count; ++i) width = greater(width, problems[i].n);
  Tiles<kMath, sizeof(T)>::Product::launch(width, [&](auto shape) {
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
  Tiles<kMath, sizeof(T)>::Gradient::launch(gradient_width(problems, count), [&](auto shape) {
    using Shape = decltype(shape);
    return launch_gradient<T, TileSums<T, kMath, Shape>, Shape>(problems, count, context);
  });
}

template <class T, Math kMath>
bool both_gradients(const MatmulProblem& p, const MatmulProblem& product, const Context& context) {
  return Tiles<kMath, sizeof(T)>::Both::launch(p.k, p.n, [&](auto shared) {
    using Shape = typename decltype(shared)::Shape;
    using Input = InputGradient<T, kMath, Shape, decltype(shared)::kWarpsM>;
    return launch_gradient<T, TileSums<T, kMath, Shape>, Shape, Input>(&p, 1, context, &product);
  });
}

template <class T, Math kMath>
constexpr MatmulVariant kVariant{product<T, kMath>, gradient<T, kMath>, both_gradients<T, kMath>};

}  // namespace gnnlayers::cuda

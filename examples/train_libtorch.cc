// Trains a small classifier on the tenon device from C++, with no Python in the process.
//
//   ./dev bazel run //examples:train_libtorch              on the host driver
//   ./dev bazel run //examples:train_libtorch -- DRIVER    on the driver at that absolute path
//   ./dev bazel run //examples:train_libtorch -- cpu       on stock LibTorch, to compare
#include <tenon/libtorch.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>

#include <cstdio>
#include <exception>
#include <numbers>
#include <string>

namespace {

constexpr int64_t kPoints = 512;
constexpr int64_t kClasses = 3;
constexpr int64_t kWidth = 64;
constexpr int kSteps = 200;

struct Classifier : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& points) {
    return last(torch::gelu(middle(torch::gelu(first(points)))));
  }

  torch::nn::Linear first = register_module("first", torch::nn::Linear(2, kWidth));
  torch::nn::Linear middle = register_module("middle", torch::nn::Linear(kWidth, kWidth));
  torch::nn::Linear last = register_module("last", torch::nn::Linear(kWidth, kClasses));
};

// Points on the arms of a spiral, and the arm of each.
struct Spiral {
  explicit Spiral(torch::Device device) {
    arms = torch::randint(kClasses, {kPoints}, torch::kInt64);
    const torch::Tensor radius = torch::rand({kPoints}) * 2 + 0.2;
    const torch::Tensor angle =
        arms * (2 * std::numbers::pi / kClasses) + radius * 2.5 + torch::randn({kPoints}) * 0.2;
    points = torch::stack({radius * angle.cos(), radius * angle.sin()}, 1).to(device);
    arms = arms.to(device);
  }

  torch::Tensor points, arms;
};

void Train(torch::Device device) {
  // Weights and data are drawn on the CPU, so that every device gets the same ones.
  at::manual_seed(0);
  Classifier model;
  model.to(device);
  torch::optim::AdamW optimizer(model.parameters(), torch::optim::AdamWOptions(5e-3));
  for (int step = 1; step <= kSteps; ++step) {
    const Spiral batch(device);
    const torch::Tensor loss = torch::cross_entropy_loss(model.forward(batch.points), batch.arms);
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    if (step == 1 || step % 25 == 0) std::printf("step %3d  loss %.5f\n", step, loss.item<float>());
  }

  const torch::NoGradGuard no_grad;
  const Spiral unseen(device);
  const torch::Tensor right = model.forward(unseen.points).argmax(1).eq(unseen.arms).sum();
  std::printf("%d of %d unseen points are right, on %s\n", right.item<int>(),
              static_cast<int>(kPoints), right.device().str().c_str());
}

}  // namespace

int main(int count, char** arguments) try {
  if (count < 2) {
    std::fputs("usage: train_libtorch DRIVER.so | cpu\n", stderr);
    return 2;
  }
  // The last argument, since `bazel run` puts the host driver before the user's.
  const std::string driver = arguments[count - 1];
  if (driver != "cpu") tenon::Initialize(driver);
  Train(torch::Device(driver == "cpu" ? "cpu" : "tenon:0"));
} catch (const c10::Error& error) {
  std::fprintf(stderr, "train_libtorch: %s\n", error.what_without_backtrace());
  return 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "train_libtorch: %s\n", error.what());
  return 1;
}

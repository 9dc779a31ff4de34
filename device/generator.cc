#include "device/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/PhiloxRNGEngine.h>

#include <cstring>
#include <mutex>
#include <vector>

#include "device/default_generators.h"
#include "device/driver/current_device.h"
#include "device/driver/loader.h"

namespace tenon {
namespace {

// Each Philox counter gives this many positions.
constexpr uint64_t kPositionsPerCounter = 4;

class PhiloxGenerator final : public c10::GeneratorImpl {
 public:
  explicit PhiloxGenerator(c10::DeviceIndex device)
      : GeneratorImpl({kTenon, device}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  uint64_t get_offset() const override { return state_.offset; }

  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % kPositionsPerCounter == 0, "A ", kTenon,
                " generator's offset must be a multiple of 4, but got ", offset);
    state_.offset = offset;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(RandomState), "A ", kTenon, " RNG state has ",
                sizeof(RandomState), " bytes, but got ", bytes.numel(),
                ". Was it saved from another kind of device?");
    RandomState state{};
    std::memcpy(&state, bytes.data(), sizeof(state));
    set_offset(state.offset);
    state_.seed = state.seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(RandomState)}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof(state_));
    return bytes.getIntrusivePtr();
  }

  RandomState Draw(uint64_t count) {
    const std::scoped_lock lock(mutex_);
    const RandomState drawn = state_;
    state_.offset +=
        (count + kPositionsPerCounter - 1) / kPositionsPerCounter * kPositionsPerCounter;
    return drawn;
  }

 private:
  GeneratorImpl* clone_impl() const override {
    auto* copy = new PhiloxGenerator(device_.index());
    copy->state_ = state_;
    return copy;
  }

  RandomState state_{c10::default_rng_seed_val, 0};
};

}  // namespace

const std::vector<at::Generator>& DefaultGenerators() {
  static const auto* const generators = [] {
    auto* all = new std::vector<at::Generator>;
    for (c10::DeviceIndex each = 0; each < kMaxDevices; ++each) {
      all->emplace_back(at::make_generator<PhiloxGenerator>(each)).seed();
    }
    return all;
  }();
  return *generators;
}

const at::Generator& DefaultGenerator(c10::DeviceIndex device) {
  return DefaultGenerators()[ResolveDevice(device)];
}

at::Generator NewGenerator(c10::DeviceIndex device) {
  return at::make_generator<PhiloxGenerator>(ResolveDevice(device));
}

RandomState DrawPositions(const std::optional<at::Generator>& generator, c10::DeviceIndex device,
                          uint64_t count) {
  const at::Generator& chosen =
      generator.has_value() && generator->defined() ? *generator : DefaultGenerator(device);
  TORCH_CHECK(chosen.device().type() == kTenon, "Expected a '", kTenon,
              "' device type for generator but found '", chosen.device().type(),
              "'. Make it with torch.Generator(device='", kTenon, "').");
  return chosen.get<PhiloxGenerator>()->Draw(count);
}

at::Generator DrawCpuGenerator(const std::optional<at::Generator>& generator,
                               c10::DeviceIndex device) {
  const RandomState drawn = DrawPositions(generator, device, 1);
  // Seeding the Mersenne Twister would keep 32 bits, and streams would repeat within a long run. So
  // Philox fills its state, from counters that no driver kernel uses: theirs end in a zero word.
  at::philox_engine philox(drawn.seed, ~(drawn.offset / kPositionsPerCounter));
  at::mt19937 engine;
  at::mt19937_data_pod data = engine.data();
  for (uint32_t& word : data.state_) word = philox();
  engine.set_data(data);
  at::Generator cpu = at::make_generator<at::CPUGeneratorImpl>();
  cpu.get<at::CPUGeneratorImpl>()->set_engine(engine);
  return cpu;
}

}  // namespace tenon

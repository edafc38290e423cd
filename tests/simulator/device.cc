// Registers the simulator with torch as its private device: streams, events and allocators.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>

#include "timeline.h"

namespace simulator {
namespace {

// There are two, so that a tensor can lie on one that is not current. They share their streams and memory.
constexpr c10::DeviceIndex kDeviceCount = 2;
thread_local c10::DeviceIndex current_index = 0;

c10::Device current_device() { return {kType, current_index}; }
c10::Stream stream_numbered(c10::StreamId id, c10::Device device) {
  return c10::Stream(c10::Stream::UNSAFE, device.has_index() ? device : current_device(), id);
}

struct Streams final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  c10::Device getDevice() const override { return current_device(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(current_index, device.index())};
  }
  void setDevice(c10::Device device) const override { current_index = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_index = device.index(); }

  c10::Stream getStream(c10::Device device) const override { return stream_numbered(current_stream(), device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_numbered(0, device); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return stream_numbered(timeline().make_stream(), device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_numbered(std::exchange(current_stream(), stream.id()), stream.device());
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new Clock;
    *static_cast<Clock*>(*event) = timeline().record(stream.id());
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Clock*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) timeline().wait(stream.id(), *static_cast<Clock*>(event));
  }
  bool queryEvent(void* event) const override { return event == nullptr; }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) timeline().wait_on_host(*static_cast<Clock*>(event));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    timeline().wait_on_host(timeline().record(stream.id()));
  }
  void synchronizeDevice(c10::DeviceIndex /*device*/) const override {
    timeline().wait_on_host(timeline().everything());
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    timeline().lend(data.get(), stream.id());
  }
};

struct DeviceMemory : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    void* data = timeline().allocate(bytes);
    return {data, data, [](void* block) { timeline().free(block); }, current_device()};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override { std::memcpy(to, from, bytes); }
};

class PinnedMemory final : public DeviceMemory {
 public:
  static PinnedMemory& only() {
    static auto* const memory = new PinnedMemory;
    return *memory;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    const std::lock_guard lock(mutex_);
    auto* data = static_cast<char*>(c10::alloc_cpu(bytes + 1));
    ends_[data] = data + bytes + 1;
    return {data, data, [](void* block) { only().free(static_cast<char*>(block)); }, c10::kCPU};
  }

  bool has(const void* address) {
    const std::lock_guard lock(mutex_);
    const auto next = ends_.upper_bound(static_cast<const char*>(address));
    return next != ends_.begin() && address < std::prev(next)->second;
  }

 private:
  void free(char* data) {
    const std::lock_guard lock(mutex_);
    ends_.erase(data);
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::map<const char*, const char*> ends_;
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDeviceCount; }
  c10::DeviceIndex getCurrentDevice() const override { return current_index; }
  at::Device getDeviceFromPtr(void* /*data*/) const override { return current_device(); }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::only().has(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedMemory::only(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*device*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t bytes) const override {
    c10::DataPtr larger = c10::GetAllocator(kType)->allocate(bytes);
    if (const std::size_t kept = std::min(bytes, storage.nbytes()); kept > 0) {
      std::memcpy(larger.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(bytes);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Streams);

[[maybe_unused]] const bool kIsRegistered = [] {
  c10::SetAllocator(kType, new DeviceMemory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace
}  // namespace simulator

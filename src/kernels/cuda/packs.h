// How a thread walks through its block's share of a row: eight elements at a time, in 16-byte accesses, or one at a
// time where memory is not aligned for that.
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/cuda/tables.h"

#ifdef __CUDACC_RTC__
#define ISOSHARD_UNROLL _Pragma("unroll")
#else
#define ISOSHARD_UNROLL
#endif

namespace isoshard::kernels::cuda {

// A block's shared memory.
struct Scratch {
  Count integers[kSumIntegers];
  unsigned half_digits[2 * kDigits];
  unsigned largest;
};

struct Place {
  unsigned block;  // Within its row.
  int thread;
  int phase;
  Scratch* scratch;
};

struct alignas(16) Quad {
  unsigned words[4];
};

inline constexpr int kWide = 8;

// The elements that a thread takes at once.
template <int kCount>
struct Span {
  Count first;
};

template <int kCount>
struct Pack {
  float lanes[kCount];

  template <typename Body>
  void for_each(Body body) {
    ISOSHARD_UNROLL
    for (int lane = 0; lane < kCount; ++lane) body(lanes[lane], lane);
  }
};

// Bytes as they were read. Widening them is a step of its own, so that several reads can be under way at once.
template <int kCount>
struct Fetched {
  Quad low;
  Quad high;
  Format format;
};

template <typename... Pointers>
inline unsigned address_bits(Pointers... pointers) {
  return (static_cast<unsigned>(reinterpret_cast<unsigned long long>(pointers)) | ...);
}

template <typename Body>
inline void for_each_span(Count count, int block_elements, Place place, unsigned addresses, Body body) {
  const Count first = static_cast<Count>(place.block) * block_elements;
  const int size = count - first < block_elements ? static_cast<int>(count - first) : block_elements;
  const int wide = addresses % sizeof(Quad) == 0 ? size / kWide * kWide : 0;
  for (int at = place.thread * kWide; at < wide; at += kThreads * kWide) body(Span<kWide>{first + at});
  for (int at = wide + place.thread; at < size; at += kThreads) body(Span<1>{first + at});
}

template <int kCount>
inline Fetched<kCount> fetch(const void* data, Format format, Span<kCount> span) {
  const char* address = static_cast<const char*>(data) + span.first * width(format);
  Fetched<kCount> fetched{{}, {}, format};
  if constexpr (kCount == 1) {
    fetched.low.words[0] = format == Format::Float32 ? read<unsigned>(address) : read<unsigned short>(address);
  } else {
    fetched.low = read<Quad>(address);
    if (format == Format::Float32) fetched.high = read<Quad>(address + sizeof(Quad));
  }
  return fetched;
}

inline float as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned as_bits(float x) { return __builtin_bit_cast(unsigned, x); }

template <int kCount>
inline Pack<kCount> widen(const Fetched<kCount>& fetched) {
  Pack<kCount> pack;
  const auto half = [&](int lane) { return fetched.low.words[lane / 2] >> (lane % 2 * 16); };
  if (fetched.format == Format::Float32) {
    pack.for_each([&](float& x, int lane) {
      x = as_float(lane < 4 ? fetched.low.words[lane % 4] : fetched.high.words[lane % 4]);
    });
  } else if (fetched.format == Format::BFloat16) {
    pack.for_each([&](float& x, int lane) { x = as_float(half(lane) << 16); });
  } else {
    pack.for_each([&](float& x, int lane) { x = float16_value<float>(half(lane)); });
  }
  return pack;
}

template <int kCount>
inline Fetched<kCount> narrow(Pack<kCount> pack, Format format) {
  Fetched<kCount> bytes{{}, {}, format};
  const auto put_half = [&](unsigned half, int lane) { bytes.low.words[lane / 2] |= half << (lane % 2 * 16); };
  if (format == Format::Float32) {
    pack.for_each([&](float x, int lane) { (lane < 4 ? bytes.low : bytes.high).words[lane % 4] = as_bits(x); });
  } else if (format == Format::BFloat16) {
    pack.for_each([&](float x, int lane) { put_half(bfloat16_bits<unsigned>(x), lane); });
  } else {
    pack.for_each([&](float x, int lane) { put_half(float16_bits<unsigned>(x), lane); });
  }
  return bytes;
}

template <int kCount>
inline Pack<kCount> rounded_to(const Pack<kCount>& pack, Format format) {
  return format == Format::Float32 ? pack : widen(narrow(pack, format));
}

template <int kCount>
inline void store(const Pack<kCount>& pack, void* data, Format format, Span<kCount> span) {
  char* address = static_cast<char*>(data) + span.first * width(format);
  const Fetched<kCount> bytes = narrow(pack, format);
  if constexpr (kCount == 1) {
    const unsigned word = bytes.low.words[0];
    format == Format::Float32 ? write(address, word) : write(address, static_cast<unsigned short>(word));
  } else {
    write(address, bytes.low);
    if (format == Format::Float32) write(address + sizeof(Quad), bytes.high);
  }
}

}  // namespace isoshard::kernels::cuda

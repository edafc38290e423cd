// Casting, checking a cast, packing and unpacking, and scaling in place.
#pragma once

#include "kernels/cuda/packs.h"

namespace isoshard::kernels::cuda {

// Returns how many bytes were whole words. The reads of a batch do not wait for its writes.
template <typename Word>
inline int copy_words(const char* from, char* to, int bytes, int thread) {
  constexpr int kBatch = 4;
  constexpr int kWord = sizeof(Word);
  constexpr int kStep = kThreads * kWord;
  const int whole = bytes / kWord * kWord;
  for (int at = thread * kWord; at < whole; at += kBatch * kStep) {
    Word words[kBatch] = {};
    ISOSHARD_UNROLL
    for (int index = 0; index < kBatch; ++index) {
      if (at + index * kStep < whole) words[index] = read<Word>(from + at + index * kStep);
    }
    ISOSHARD_UNROLL
    for (int index = 0; index < kBatch; ++index) {
      if (at + index * kStep < whole) write(to + at + index * kStep, words[index]);
    }
  }
  return whole;
}

inline void run(const Copy::Head& /*head*/, const Copy::Row* row, Place place) {
  if (row->casts) {
    return for_each_span(row->count, kBlockElements, place, address_bits(row->from, row->to), [&](auto span) {
      store(widen(fetch(row->from, row->from_format, span)), row->to, row->to_format, span);
    });
  }
  const auto blocks_in_piece = static_cast<unsigned>(blocks_for(row->count, Copy::kBlockBytes));
  const Count piece = place.block / blocks_in_piece;
  const Count first = static_cast<Count>(place.block % blocks_in_piece) * Copy::kBlockBytes;
  const char* from = row->from + piece * row->from_stride + first;
  char* to = row->to + piece * row->to_stride + first;
  const int bytes = row->count - first < Copy::kBlockBytes ? static_cast<int>(row->count - first) : Copy::kBlockBytes;

  const unsigned addresses = address_bits(from, to);
  const int done = addresses % 16 == 0  ? copy_words<Quad>(from, to, bytes, place.thread)
                   : addresses % 4 == 0 ? copy_words<unsigned>(from, to, bytes, place.thread)
                   : addresses % 2 == 0 ? copy_words<unsigned short>(from, to, bytes, place.thread)
                                        : 0;
  copy_words<unsigned char>(from + done, to + done, bytes - done, place.thread);
}

inline void run(const CompareCast::Head& head, const CompareCast::Row* row, Place place) {
  const Input from = row->from;
  const Input to = row->to;
  bool differs = false;
  for_each_span(row->count, kBlockElements, place, address_bits(from.data, to.data), [&](auto span) {
    const auto source = fetch(from.data, from.format, span);
    const auto found = widen(fetch(to.data, to.format, span));
    rounded_to(widen(source), to.format).for_each([&](float x, int lane) {
      const float y = found.lanes[lane];
      differs |= x != y && (x == x || y == y);
    });
  });
  if (differs) write<unsigned char>(head.is_equal, 0);
}

inline void run(const Scale::Head& head, const Scale::Row* row, Place place) {
  const auto factor = static_cast<float>(read<double>(head.factor));
  if (factor == 1) return;
  const Output values = row->values;
  for_each_span(row->count, kBlockElements, place, address_bits(values.data), [&](auto span) {
    auto pack = widen(fetch(values.data, values.format, span));
    pack.for_each([&](float& x, int /*lane*/) { x *= factor; });
    store(pack, values.data, values.format, span);
  });
}

}  // namespace isoshard::kernels::cuda

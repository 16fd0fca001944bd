// One sample of torch.multinomial: the item with the largest probability over an exponential variate. torch makes a
// variate for every item. Here the generator moves as far, but only an item that could win gets one.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "sampling/rows.h"

namespace offroad::sampling {
namespace {

constexpr int kWords = 624, kShift = 397;  // of MT19937

// The start of what `Generator.get_state` gives.
struct SavedState {
  uint64_t seed;
  int32_t left, is_seeded;  // `left` is one more than the words that are unused
  uint64_t next, words[kWords];
};

class Twister {
 public:
  explicit Twister(const SavedState& saved) : used_(kWords + 1 - saved.left) {
    require(saved.left > 0 && used_ >= 0 && (used_ == kWords || uint64_t(used_) == saved.next));
    std::copy_n(saved.words, kWords, words_);
  }

  void save(SavedState& saved) const {
    std::copy_n(words_, kWords, saved.words);
    saved.left = int32_t(kWords + 1 - used_), saved.next = used_;
  }

  void skip(Index count) {
    for (used_ += count; used_ > kWords; used_ -= kWords) twist();
  }

  uint32_t next() {
    skip(1);
    uint32_t y = words_[used_ - 1];
    y ^= y >> 11, y ^= y << 7 & 0x9d2c5680u, y ^= y << 15 & 0xefc60000u;
    return y ^ y >> 18;
  }

 private:
  void twist() {
    const auto step = [this](int i, int following, int far) {
      const uint32_t y = (words_[i] & 0x80000000u) | (words_[following] & 0x7fffffffu);
      words_[i] = words_[far] ^ y >> 1 ^ (-(y & 1) & 0x9908b0dfu);
    };
    for (int i = 0; i < kWords - kShift; ++i) step(i, i + 1, i + kShift);
    for (int i = kWords - kShift; i < kWords - 1; ++i) step(i, i + 1, i + kShift - kWords);
    step(kWords - 1, 0, kShift - 1);
  }

  uint32_t words_[kWords];
  Index used_;
};

// A variate takes two words, whose lower 53 bits are a uniform number.
Index draw_from(const float* probabilities, Index count, Twister& twister) {
  Index winner = 0, passed = 0;
  float best = 0;
  for_each_wanted(probabilities, count, [](float p) { return p != 0; }, [&](Index i) {
    const float p = probabilities[i];
    require(p > 0 && p <= FLT_MAX);
    twister.skip(2 * (i - passed)), passed = i + 1;
    const uint64_t upper = twister.next() & 0x1fffff;
    // A variate is no less than its uniform number. The margin is for rounding.
    if (p < 0.999 * 0x1p-21 * best * double(upper)) return twister.skip(1);
    const float score = p / float(-std::log1p(-0x1p-53 * double(upper << 32 | twister.next())));
    if (score > best) best = score, winner = i;
  });
  twister.skip(2 * (count - passed));
  require(std::isnormal(best));
  return winner;
}

}  // namespace

// (probabilities, a generator's state as int8). It moves that state on, unless it finds the call invalid.
nb::object draw(Fields in, int) {
  const Tensor probabilities = in.tensor(), state = in.tensor();
  const Rows rows(probabilities);
  SavedState saved;
  require(state.dtype == DType::i8 && state.rank == 1 && state.is_contiguous() && state.shape[0] >= Index(sizeof saved));
  std::memcpy(&saved, state.data, sizeof saved);
  Twister twister(saved);
  nb::object out;
  const Tensor winners = allocate(out, probabilities, DType::i64, {rows.count, 1});
  {
    nb::gil_scoped_release unlocked;
    for (Index row = 0; row < rows.count; ++row) reinterpret_cast<Index*>(winners.data)[row] = draw_from(rows[row], rows.width, twister);
  }
  twister.save(saved);
  std::memcpy(state.data, &saved, sizeof saved);
  return nb::make_tuple(out);
}

}  // namespace offroad::sampling

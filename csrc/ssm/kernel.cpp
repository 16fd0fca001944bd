// The state space scan: hands a unit to its method.
#include "ssm/chunked.h"
#include "ssm/selective.h"
#include "ssm/step.h"

namespace offroad::OFFROAD_ISA {
namespace {

template <class Use>
void with_method(Arena& arena, const Problem& p, Use use) {
  switch (p.method) {
    case Method::step: return use(Step(arena, p));
    case Method::selective: return use(Selective(arena, p));
    case Method::chunked: return use(Chunked(arena, p));
  }
}

size_t scratch_bytes(const Problem& p) {
  Arena arena{nullptr};
  with_method(arena, p, [](auto) {});
  return arena.used;
}

void advance(const Problem& p, const Unit& unit, char* scratch) {
  if (unit.row->skipped) return;
  Arena arena{scratch};
  with_method(arena, p, [&](auto method) { method.run(unit); });
}

}  // namespace

extern const ssm::Kernels ssm_kernels = {kLanes, scratch_bytes, advance};

}  // namespace offroad::OFFROAD_ISA

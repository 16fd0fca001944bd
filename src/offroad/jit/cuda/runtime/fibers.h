// Stacks, and the switch between them. swapcontext would make a system call at each switch.
#pragma once
#include <signal.h>
#include <sys/mman.h>

#include <cstddef>
#include <vector>

// Saves the registers that a call preserves, leaves the stack pointer in `from`, and resumes `to`.
extern "C" void offroad_switch(void** from, void* to);

#if defined(__x86_64__)
constexpr int kSavedWords = 8, kReturnWord = 6;
asm(R"(
  .pushsection .text
  .globl offroad_switch
  .hidden offroad_switch
offroad_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#elif defined(__aarch64__)
constexpr int kSavedWords = 20, kReturnWord = 11;
asm(R"(
  .pushsection .text
  .balign 4
  .globl offroad_switch
  .hidden offroad_switch
offroad_switch:
  sub sp, sp, 160
  stp x19, x20, [sp]; stp x21, x22, [sp, 16]; stp x23, x24, [sp, 32]
  stp x25, x26, [sp, 48]; stp x27, x28, [sp, 64]; stp x29, x30, [sp, 80]
  stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp]; ldp x21, x22, [sp, 16]; ldp x23, x24, [sp, 32]
  ldp x25, x26, [sp, 48]; ldp x27, x28, [sp, 64]; ldp x29, x30, [sp, 80]
  ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
  add sp, sp, 160
  ret
  .popsection
)");
#else
#error "CUDA kernels run only on x86-64 and 64-bit Arm"
#endif

namespace offroad {

// CUDA allows a thread 512 KiB. The odd size spreads the stacks' tops over the cache's sets.
constexpr size_t kStackBytes = (576 << 10) + 832;
constexpr unsigned kMostThreads = 1024;

// Only touched pages take memory, and threads that never wait all use the same stack.
class Stacks {
 public:
  ~Stacks() {
    stack_t none = {nullptr, SS_DISABLE, 0};
    if (has_signal_stack_) sigaltstack(&none, nullptr);
    if (memory_) munmap(memory_, kBytes);
  }
  bool reserve() {
    if (memory_) return true;
    void* got = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (got == MAP_FAILED) return false;
    madvise(got, kBytes, MADV_NOHUGEPAGE);
    mprotect(got, 1, PROT_NONE);
    memory_ = static_cast<char*>(got);
    stack_t for_signals;  // so that a kernel which overflows its stack can be stopped
    if (sigaltstack(nullptr, &for_signals) == 0 && for_signals.ss_flags & SS_DISABLE) {
      for_signals = {memory_ + kStackBytes * kMostThreads, 0, kStackBytes};
      has_signal_stack_ = sigaltstack(&for_signals, nullptr) == 0;
    }
    return true;
  }
  void free_all() { free_.clear(), used_ = 0; }
  void give_back(char* stack) { free_.push_back(stack); }
  char* take() {
    if (free_.empty()) return memory_ + kStackBytes * used_++;
    char* stack = free_.back();
    free_.pop_back();
    return stack;
  }
  // What to switch to, so that `entry` starts on this stack.
  static void* prepared(char* stack, void (*entry)()) {
    void** top = reinterpret_cast<void**>(stack + kStackBytes - 256) - kSavedWords;
    top[kReturnWord] = reinterpret_cast<void*>(entry);
    return top;
  }

 private:
  static constexpr size_t kBytes = kStackBytes * (kMostThreads + 1);
  bool has_signal_stack_ = false;
  char* memory_ = nullptr;
  size_t used_ = 0;
  std::vector<char*> free_;
};

}  // namespace offroad

// Runs a job's pieces on several threads.
//
// There is no barrier of threads: any thread takes any piece, and a job is over when its pieces
// are. A helper that the system has descheduled between pieces therefore delays nothing.
#pragma once

#include <sys/resource.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

class Pool {
 public:
  Pool(int threads, size_t l2_bytes) : l2_bytes(l2_bytes) {
    for (int i = 1; i < threads; i++) helpers_.emplace_back([this] { help(); });
  }

  ~Pool() {
    closing_ = true;
    work_.signal();
    for (auto& helper : helpers_) helper.join();
  }

  int threads() const { return int(helpers_.size()) + 1; }

  // Has the helpers take on the calling thread's niceness, which Linux keeps for each thread.
  void follow_caller() { niceness_ = getpriority(PRIO_PROCESS, 0); }

  // Calls f(0) to f(pieces - 1) and returns when all are done. One caller at a time.
  template <class F>
  void run(int pieces, const F& f) {
    if (pieces <= 1 || helpers_.empty()) {
      for (int piece = 0; piece < pieces; piece++) f(piece);
      return;
    }
    job_ = &f;
    call_ = [](const void* job, int piece) { (*static_cast<const F*>(job))(piece); };
    pieces_ = pieces;
    unfinished_ = pieces;
    unclaimed_ = pieces;
    work_.signal();
    take_pieces();
    done_.await([this] { return unfinished_ == 0; });
  }

  // For the caller, to hold data that a job's pieces share.
  Scratch shared;
  const size_t l2_bytes;  // One thread's share of its second-level cache.

 private:
  using Clock = std::chrono::steady_clock;

  // Spins across the gaps within a step. Across those between steps it offers its core to other
  // threads but stays awake, since a virtual machine can take milliseconds to wake an idle core.
  class Event {
   public:
    template <class F>
    void await(F happened) {
      using std::chrono::microseconds;
      const auto began = Clock::now();
      for (auto now = began; now - began < microseconds(3000); now = Clock::now()) {
        for (int spin = 0; spin < 32; spin++) {
          if (happened()) return;
#if defined(__x86_64__)
          _mm_pause();
#endif
        }
        if (now - began > microseconds(50)) std::this_thread::yield();
      }
      std::unique_lock<std::mutex> lock(mutex_);
      sleepers_++;
      changed_.wait(lock, happened);
      sleepers_--;
    }

    void signal() {
      if (sleepers_ == 0) return;
      { std::lock_guard<std::mutex> lock(mutex_); }
      changed_.notify_all();
    }

   private:
    std::mutex mutex_;
    std::condition_variable changed_;
    std::atomic<int> sleepers_{0};
  };

  // The job's fields are read only after a claim, which keeps that job from ending.
  void take_pieces() {
    for (int left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      call_(job_, pieces_ - left);
      if (--unfinished_ == 0) done_.signal();
      left = unclaimed_;
    }
  }

  void help() {
    [[maybe_unused]] FlushDenormals flush;
    for (int own = getpriority(PRIO_PROCESS, 0); !closing_;) {
      work_.await([this] { return unclaimed_ > 0 || closing_; });
      if (own < niceness_) setpriority(PRIO_PROCESS, 0, own = niceness_);
      take_pieces();
    }
  }

  const void* job_ = nullptr;
  void (*call_)(const void*, int) = nullptr;
  int pieces_ = 0;
  std::atomic<int> unclaimed_{0}, unfinished_{0}, niceness_{PRIO_MIN};
  std::atomic<bool> closing_{false};
  Event work_, done_;
  std::vector<std::thread> helpers_;
};

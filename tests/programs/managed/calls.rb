# calls.rb MODE: runs one kind of call without end. Tests find a line by the word in its comment.
ROUNDS = 500_000

module Work
  def self.spin(rounds = ROUNDS)
    rounds -= 1 while rounds > 0 # spin
  end
end

class Shop
  def report
    Shop.total while true # report
  end

  def self.total
    Work.spin # total
  end
end

class Branch < Shop
end

def chain
  Branch.new.report # chain
end

# Work whose shares are measured has a random length, so that it cannot keep step with the sampling timer.
def lines
  while true
    count, rounds = 0, ROUNDS / 2 + rand(ROUNDS)
    count += 1 while count < rounds # light
    count = -2 * rounds
    count += 1 while count < rounds # heavy
  end
end

def locked
  Work.spin || Thread.pass while true
end

def unlocked
  require "zlib"
  # Zlib takes the lock back for each 16 KiB of output, and this gives little.
  data = "0" * (1 << 24)
  Zlib.deflate(data) while true
end

def threads
  [Thread.new { unlocked }, Thread.new { locked }].each(&:join)
end

def in_fiber
  Fiber.yield(Work.spin) while true
end

def fibers
  fiber = Fiber.new { in_fiber }
  fiber.resume while true
end

def callback
  "a" =~ /a/
  [1, 2].sort_by { Work.spin.to_i } while true # callback
end

def nested
  rows = Array.new(300) { |row| [*1..30, row * 7 % 100] }
  rows.sort while true
end

def garbage
  kept = Array.new(100_000) { Object.new }
  GC.start while kept
end

def descend(depth)
  Work.spin while depth == 0
  descend(depth - 1)
end

def deep
  descend(499)
end

def 価格
  Work.spin while true
end

def names
  価格
end

def first(made)
  made.of_first
end

def other(made)
  made.of_other
end

def reuse
  while true
    %w[first other].each do |caller|
      send(caller, Module.new.tap { |made| made.module_eval("def self.of_#{caller}; Work.spin; end") })
      GC.start
    end
  end
end

def templates
  while true
    { first: 1, other: 2 }.each do |caller, line|
      [[caller, 1], [:same, line]].each do |file, at|
        send(caller, Template.new(eval("proc { Work.spin }", nil, "#{file}.rb", at)))
        GC.start
      end
    end
  end
end

Template = Struct.new(:code) do
  def of_first
    code.call
  end
  alias of_other of_first
end

def nap
  sleep(0.01) while true
end

def brief
  used = -> { Process.clock_gettime(Process::CLOCK_PROCESS_CPUTIME_ID) }
  finish = 3 * used.call # The interpreter's start is then a third, on any machine.
  Work.spin(ROUNDS) while used.call < finish
end

puts "ready"
$stdout.flush
send(ARGV[0]) # top

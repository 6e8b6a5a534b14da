# Sleeps in a method. The native `catch` calls back into the script, so the evaluator runs again.
class Worker
  def self.rest(seconds)
    sleep(seconds)
  end

  def serve
    catch(3600) do |seconds|
      Worker.rest(seconds)
    end
  end
end

trap("ABRT", "SYSTEM_DEFAULT")
puts "ready"
$stdout.flush
Worker.new.serve

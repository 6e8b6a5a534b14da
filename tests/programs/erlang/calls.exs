# Spends its time in a chain of three functions, and prints a line first.
defmodule Market.Shop do
  def report(x), do: total(x) + 1 # report
  defp total(x), do: spin(100_000, x) + 1 # total
  defp spin(0, x), do: x
  defp spin(n, x), do: spin(n - 1, x |> mix(n) |> mix(n) |> mix(n) |> mix(n) |> mix(n) |> mix(n) |> mix(n) |> mix(n))

  # The scheduler takes over after a number of calls, so each call does enough for that to be a tiny part of the time.
  @compile {:inline, mix: 2}
  defp mix(x, n), do: Bitwise.band(x * 31 + n, 65_535)
end

IO.puts("ready")
Stream.iterate(1, &Market.Shop.report/1) |> Stream.run()

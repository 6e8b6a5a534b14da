<?php
// calls.php MODE: makes one kind of call for ever. A comment at the end of a line marks it for a test.
declare(strict_types=1);

function spin(int $rounds = 20000): int
{
    for ($sum = 0; $rounds > 0; $rounds--) { $sum += $rounds; }
    return $sum;
}

// The second loop takes three times as long as the first, and neither calls anything. Work whose
// shares are measured has a random length, so that it cannot keep step with the sampling timer.
function lines(): void
{
    $rounds = rand(5000, 15000);
    for ($sum = 0, $round = $rounds; $round > 0; $round--) { $sum += $round; } // light
    for ($sum = 0, $round = 3 * $rounds; $round > 0; $round--) { $sum += $round; } // heavy
}

function callback(): void
{
    array_map(fn ($rounds) => spin($rounds), [20000]); // map
}

function producer(): Generator
{
    while (true) {
        yield spin(); // produce
    }
}

function relay(): Generator
{
    yield from producer(); // relay
}

function source(): Generator
{
    yield from relay(); // source
}

function generators(): void
{
    foreach (source() as $value) {
    }
}

function inner_fiber(): void
{
    while (true) {
        Fiber::suspend(spin());
    }
}

function outer_fiber(): void
{
    $fiber = new Fiber('inner_fiber');
    for ($fiber->start(); true; $fiber->resume()) {
        Fiber::suspend();
    }
}

function fibers(): void
{
    $fiber = new Fiber('outer_fiber');
    for ($fiber->start(); true; $fiber->resume()) {
    }
}

function descend(int $depth): int
{
    return $depth > 0 ? descend($depth - 1) + 1 : spin(500000);
}

function deep(): void
{
    descend(300);
}

function too_deep(): void
{
    descend(5000);
}

// Each of 100 functions calls the next. Their names are too long for the BPF program to copy.
function long_names(): void
{
    $name = fn (int $number) => $number > 100 ? 'spin' : "f{$number}_" . str_repeat('x', 1500);
    for ($number = 1; $number <= 100 && !function_exists($name(100)); $number++) {
        eval("function {$name($number)}() { return {$name($number + 1)}(); }");
    }
    $name(1)();
}

// PCRE's JIT compiler maps and unmaps executable memory.
function regex(): void
{
    static $count = 0;
    preg_match('/a' . $count++ . '[b-z]+(x|y)*/', 'hello');
    spin();
}

// The two pieces of code are made and freed in turn, at the same addresses.
function first(): void
{
    eval('spin(rand(5000, 35000));'); // first
}

function second(): void
{
    eval('spin(rand(5000, 35000));'); // second
}

function reuse(): void
{
    first();
    second();
}

function nap(): void
{
    usleep(2000);
}

echo "ready\n";
while (true) {
    $argv[1](); // top
}

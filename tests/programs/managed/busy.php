<?php
// busy.php SECONDS: caller spends its time in Worker::hot, by way of the native array_map.
declare(strict_types=1);

class Worker
{
    public static function hot(int $x): int
    {
        for ($round = 0; $round < 20000; $round++) {
            $x = ($x * 31 + ($x >> 3)) & 0xffff;
        }
        return $x;
    }
}

function caller(int $x): int
{
    return Worker::hot($x) + 1;
}

function serve(float $seconds): void
{
    for ($end = microtime(true) + $seconds; microtime(true) < $end;) {
        array_map('caller', [1, 2, 3]);
    }
}

echo "ready\n";
serve((float) ($_SERVER['SECONDS'] ?? $argv[1]));

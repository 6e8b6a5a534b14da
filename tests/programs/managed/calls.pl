# calls.pl MODE: runs one kind of call without end. Tests find a line by the word in its comment.
use strict;
use utf8;
use List::Util ();

my $ROUNDS = 200_000;

sub spin {
    for (my $left = $_[0] // $ROUNDS; $left; $left--) {} # spin
    return 0;
}

sub Shop::total {
    spin(); # total
}

sub Shop::report {
    Shop::total() while 1; # report
}

sub chain {
    Shop::report(); # chain
}

# Work whose shares are measured has a random length, so that it cannot keep step with the sampling timer.
sub some_rounds { int($ROUNDS / 2 + rand $ROUNDS) }

sub lines {
    while (1) {
        my $rounds = some_rounds();
        for (my $left = $rounds; $left; $left--) {} # light
        for (my $left = 3 * $rounds; $left; $left--) {} # heavy
    }
}

sub callback {
    List::Util::first { spin() } 1 .. 100 while 1; # callback
}

sub blocks {
    while (1) {
        eval {
            my @sorted = sort { spin() || $a <=> $b } 1 .. 100; # sort
        };
    }
}

# Perl runs an eval that is called from C in a further loop of its own.
sub Tied::TIESCALAR { return bless [], 'Tied' }

sub Tied::FETCH {
    eval { spin() }; # fetch
}

sub catching {
    tie my $tied, 'Tied';
    my $copy;
    $copy = $tied while 1; # catching
}

sub strings {
    eval "spin(10 * $ROUNDS)" while 1; # strings
}

sub descend {
    spin() while $_[0] == 0;
    descend($_[0] - 1);
}

sub deep { descend(499) }

sub größe { spin() while 1 }
sub 価格 { größe() }
sub names { 価格() }

sub first { $_[0]->() }
sub other { $_[0]->() }

sub reuse {
    while (1) {
        for my $caller ('first', 'other') {
            main->can($caller)->(eval "sub of_$caller { spin(some_rounds()) } \\&of_$caller");
            delete $::{"of_$caller"};
        }
    }
}

sub templates {
    while (1) {
        for my $line (1, 2) {
            my $caller = ('first', 'other')[$line - 1];
            main->can($caller)->(eval "#line 1 $caller.pl\nsub { spin() }");
            main->can($caller)->(eval "#line $line same.pl\nsub { spin() }");
        }
    }
}

sub nap {
    select(undef, undef, undef, 0.01) while 1;
}

# The interpreter's start is then a third at most, on any machine. This clock counts hundredths of a second.
sub brief { my $end = 3 * ((times)[0] + 0.01); spin($ROUNDS) while (times)[0] < $end }

$| = 1;
print "ready\n";
main->can($ARGV[0])->(); # top
